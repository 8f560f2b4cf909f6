"""The GPU benchmark; bench/gpu/run starts it."""
