"""Back ends run a Program. Each is imported only if chosen."""

from redpoll.model.batch import Backend
from redpoll.model.options import BackendName, BackendOptions
from redpoll.model.program import Program


def choose_backend(name: BackendName) -> BackendName:
    return "cpu" if name == "auto" else name


def create_backend(program: Program, options: BackendOptions) -> Backend:
    if choose_backend(options.backend) == "reference":
        from redpoll.model.backends.reference import ReferenceBackend

        return ReferenceBackend(program, options)
    from redpoll.model.backends.cpu.backend import CpuBackend

    return CpuBackend(program, options)
