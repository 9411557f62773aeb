"""Whether CUDA starts, and if not, why."""

import os

import torch

from ..errors import StartupError

# By CUDA's major version, from NVIDIA's table of minor version compatibility.
OLDEST_DRIVERS = {"12": 525, "13": 580}


def require_cuda() -> None:
    if os.environ.get("TRITON_INTERPRET") == "1":  # the kernels then run on the CPU
        return
    if torch.version.cuda is None:
        raise StartupError(
            f"torch {torch.__version__} is built without CUDA: install a CUDA build or use --backend cpu"
        )
    try:
        torch.cuda.init()  # unlike is_available, it raises with the reason
    except RuntimeError as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise StartupError(
            f'CUDA did not start: "{reason}". This torch needs {driver_for(torch.version.cuda)},'
            " and a card that it can see (in Docker, --gpus all). To serve without one, use --backend cpu"
        ) from None


def driver_for(cuda_version: str) -> str:
    major_version, _, _ = cuda_version.partition(".")
    if major_version in OLDEST_DRIVERS:
        return f"NVIDIA driver {OLDEST_DRIVERS[major_version]} or later, for CUDA {cuda_version}"
    return f"an NVIDIA driver for CUDA {cuda_version}"
