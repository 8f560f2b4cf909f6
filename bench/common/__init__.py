"""What the CPU and GPU benchmarks share. It needs only NumPy."""
