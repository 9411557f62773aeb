"""The numba kernels. Each op has a Record of its arguments, declared beside the kernel that reads it."""
