"""Vectors, pointers, records and atomics for numba. Only this package builds LLVM IR; the kernels read as Python."""
