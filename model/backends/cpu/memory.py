"""Memory for the kernels."""

import mmap
from contextlib import suppress

import torch

from ...arithmetic import round_up
from ...errors import StartupError

HUGE_PAGE = 2 << 20
SLACK = 4096  # kernels read whole vectors, and so a little past the end


def allocate(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Zeros that take no memory until they are written. Large ones ask for huge pages, which stream faster."""
    size = count * dtype.itemsize
    try:
        # Linux aligns a mapping that is a whole number of huge pages.
        pages = mmap.mmap(-1, round_up(size + SLACK, HUGE_PAGE), flags=mmap.MAP_PRIVATE)
    except OSError:
        raise StartupError(f"not enough memory: {size / 2**30:.2f} GiB could not be reserved") from None
    if size >= HUGE_PAGE // 4:
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype, count=count)
