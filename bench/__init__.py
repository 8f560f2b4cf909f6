"""Benchmarks. Each of cpu/ and gpu/ has one command."""
