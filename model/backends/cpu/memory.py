"""Memory for the kernels."""

import mmap
from contextlib import suppress

import torch

from ...errors import StartupError

HUGE_PAGE = 2 << 20


def allocate(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Zeros that take no memory until they are written. Large ones ask for huge pages, which stream faster."""
    size = count * dtype.itemsize
    try:
        # Kernels read whole vectors, so up to one past the end. Linux aligns a whole number of huge pages.
        pages = mmap.mmap(-1, (size + 4096 + HUGE_PAGE) // HUGE_PAGE * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise StartupError(f"not enough memory: {size / 2**30:.2f} GiB could not be reserved") from None
    if size >= HUGE_PAGE // 4:
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype, count=count)
