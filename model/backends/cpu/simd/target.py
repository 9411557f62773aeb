"""The CPU that the kernels are compiled for, and the sizes that suit it."""

from llvmlite import binding
from numba import config

_FEATURES = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()


def has_feature(name: str) -> bool:
    return f"+{name}" in _FEATURES


IS_X86 = binding.get_process_triple().startswith("x86")
IS_SUPPORTED = not IS_X86 or (has_feature("fma") and has_feature("f16c"))
LANES = 32 if has_feature("avx512f") else 16  # floats in a Vector: two hardware registers, or four on NEON
TILE_ROWS = 12 if has_feature("avx512f") else 6  # as many Vectors as leave a few registers over
LINE = 16  # floats in a line of the cache
