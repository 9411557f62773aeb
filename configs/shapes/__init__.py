"""Shapes of well-known models, for benchmarks with random weights."""
