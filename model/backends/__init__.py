"""Back ends run a Program. Each is imported only if chosen."""

from redpoll.model.backends.resources import has_gpu
from redpoll.model.batch import Backend
from redpoll.model.options import BackendName, BackendOptions
from redpoll.model.program import Program


def choose_backend(name: BackendName) -> BackendName:
    if name != "auto":
        return name
    return "cuda" if has_gpu() else "cpu"


def create_backend(program: Program, options: BackendOptions) -> Backend:
    match choose_backend(options.backend):
        case "reference":
            from redpoll.model.backends.reference import ReferenceBackend

            return ReferenceBackend(program, options)
        case "cuda":
            from redpoll.model.backends.cuda.backend import CudaBackend

            return CudaBackend(program, options)
        case _:
            from redpoll.model.backends.cpu.backend import CpuBackend

            return CpuBackend(program, options)
