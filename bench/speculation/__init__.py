"""What speculation gains on a real model, and that it changes no answer."""
