"""Kernels in numba, walked by a team of threads in one call a step."""
