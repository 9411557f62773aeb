"""Back ends run a Program. Each is imported only if chosen."""

from ..batch import Backend
from ..options import BackendOptions
from ..program.program import Program
from .driver import require_cuda
from .resources import choose_backend


def create_backend(program: Program, options: BackendOptions) -> Backend:
    match choose_backend(options.backend):
        case "reference":
            from .reference.backend import ReferenceBackend

            return ReferenceBackend(program, options)
        case "cuda":
            require_cuda()  # before the import: a torch without CUDA comes without Triton
            from .cuda.backend import CudaBackend

            return CudaBackend(program, options)
        case _:
            from .cpu.backend import CpuBackend

            return CpuBackend(program, options)
