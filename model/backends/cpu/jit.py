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

# Kernels allocate nothing, so they need no reference counts, and they never raise.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
kernel = numba.njit(**_OPTIONS, no_cpython_wrapper=True)
inlined = numba.njit(**_OPTIONS, no_cpython_wrapper=True, forceinline=True)
# numba optimizes a callee again in every caller above it. Merging the outer levels first halves the compile time.
merged = numba.njit(**_OPTIONS, inline="always")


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


def entry_point(function: Callable[..., Any]) -> Any:
    """Compile a kernel that Python calls, and cache it if there is somewhere to write."""
    # numba notices edits to the function's own file only, so the folder is named after all that it may call.
    here = Path(__file__).parent
    sources = b"".join(path.read_bytes() for path in sorted([*here.glob("*.py"), *here.parents[1].glob("*.py")]))
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    previous = numba.config.CACHE_DIR
    compiled = numba.njit(**_OPTIONS)(function)
    with suppress(OSError, RuntimeError):
        folder = root / "redpoll" / f"cpu-{hashlib.sha256(sources).hexdigest()[:16]}"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            numba.config.CACHE_DIR = str(folder)
            compiled.enable_caching()
    numba.config.CACHE_DIR = previous
    return compiled
