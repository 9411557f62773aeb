"""Triton kernels on fixed buffers, replayed as one CUDA graph a step."""
