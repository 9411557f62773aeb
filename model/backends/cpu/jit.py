"""How kernels are compiled, and where the machine code is kept."""

import hashlib
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import event

from ... import arithmetic

# Kernels allocate nothing, so they need no reference counts, and they never raise.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
kernel = numba.njit(**_OPTIONS, no_cpython_wrapper=True)
inlined = numba.njit(**_OPTIONS, no_cpython_wrapper=True, forceinline=True)
# numba optimizes a callee again in every caller above it. Merging the outer levels first halves the compile time.
merged = numba.njit(**_OPTIONS, inline="always")

ceil_div = inlined(arithmetic.ceil_div)
round_up = inlined(arithmetic.round_up)

CACHED_FILES = "*/*.nb[ci]"  # numba's code, and its index


class CompileNotice(event.Listener):
    """Explains the wait, the first time that anything is compiled."""

    shown = False

    def on_start(self, _: object) -> None:
        if not self.shown:
            self.shown = True
            print("Compiling the CPU kernels; later starts reuse them.", file=sys.stderr, flush=True)

    def on_end(self, _: object) -> None:
        pass


event.register("numba:compile", CompileNotice())


class EntryPoint:
    """A kernel that Python calls, cached if there is somewhere to write.

    numba runs whatever its cache holds, so each file there has a checksum beside it.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.compiled = numba.njit(**_OPTIONS)(function)
        self.folder: Path | None = None
        previous = numba.config.CACHE_DIR
        with suppress(OSError, RuntimeError):
            folder = cache_folder()
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                remove_damaged(folder)
                self.folder = folder
                numba.config.CACHE_DIR = str(folder)
                self.compiled.enable_caching()
        numba.config.CACHE_DIR = previous

    def write_checksums(self) -> None:
        """Call it after the first call with new types."""
        if self.folder and self.compiled.stats.cache_misses:
            with suppress(OSError):
                for path in self.folder.glob(CACHED_FILES):
                    checksum_path(path).write_bytes(checksum_of(path))


def cache_folder() -> Path:
    """numba notices edits to a function's own file only, so the folder is named after all that it may call."""
    model = Path(__file__).parents[2]
    patterns = ["*.py", "program/*.py", "backends/*.py", "backends/cpu/**/*.py"]
    sources = b"".join(path.read_bytes() for pattern in patterns for path in sorted(model.glob(pattern)))
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "redpoll" / f"cpu-{hashlib.sha256(sources).hexdigest()[:16]}"


def remove_damaged(folder: Path) -> None:
    for path in folder.glob(CACHED_FILES):
        if not checksum_path(path).exists() or checksum_path(path).read_bytes() != checksum_of(path):
            path.unlink(missing_ok=True)


def checksum_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def checksum_of(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()
