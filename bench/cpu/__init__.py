"""The CPU benchmark; bench/cpu/run starts it."""
