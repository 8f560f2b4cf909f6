"""What each format of weights, and of the KV cache, costs a real model in perplexity."""
