"""How many cores and bytes there are, and how many of those bytes the weights take."""

import os
from pathlib import Path

import torch

from ..errors import StartupError
from ..options import BackendName, BackendOptions
from ..program import int8
from ..program.program import Program
from ..program.weight import Weight
from .cuda.coding import bytes_on_card

GIB = 2**30
CGROUP = Path("/sys/fs/cgroup")


def cgroup_numbers(*names: str) -> list[int]:
    """The numbers in a container's control files. There are none if it sets no limit."""
    paths = [CGROUP / name for name in names]
    words = [word for path in paths if path.exists() for word in path.read_text().split()]
    if not all(word.isdigit() for word in words):  # "max" or -1
        return []
    return [int(word) for word in words]


def available_cores() -> int:
    """Threads beyond the CPU quota are throttled, and the others then wait for them."""
    import psutil

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if limit := cgroup_numbers("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        quota, period = limit[:2]
        cores = min(cores, quota // period)
    physical_cores = psutil.cpu_count(logical=False) or cores
    return max(1, min(cores, physical_cores))


def has_gpu() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_available()


def choose_backend(name: BackendName) -> BackendName:
    if name != "auto":
        return name
    return "cuda" if has_gpu() else "cpu"


def free_memory(device: torch.device, options: BackendOptions) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info(device)
        return int(free_bytes * options.gpu_memory_fraction)
    import psutil  # not at the top, because a GPU needs only torch, triton and numpy

    limits = cgroup_numbers("memory.max", "memory/memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in limits)])


def bytes_of_weights(program: Program, options: BackendOptions, item_size: int) -> int:
    backend = choose_backend(options.backend)
    if backend == "cuda":
        return bytes_on_card(program, options, item_size)
    bytes_per_weight = int8.BYTES_PER_WEIGHT if options.quantize == "int8" else item_size
    keeps_codes = backend == "cpu" and item_size < 4  # the reference dequantizes as it loads

    def bytes_of(weight: Weight) -> float:
        if weight.parts and keeps_codes:
            return weight.depth * sum(part.width * part.format.bytes_per_weight for part in weight.parts)
        return weight.size * bytes_per_weight

    return int(sum(map(bytes_of, program.weights)))


def check_weights_fit(weight_bytes: int, free_bytes: int, program: Program, options: BackendOptions) -> None:
    if weight_bytes < free_bytes:
        return
    if any(weight.parts for weight in program.weights):
        remedy = "a smaller model"
    else:
        remedy = "--quantize int4" if options.quantize == "int8" else "--quantize int8, which halves them, or int4"
    raise StartupError(
        f"not enough memory: the weights need {weight_bytes / GIB:.2f} GiB and {free_bytes / GIB:.2f} GiB is free;"
        f" try {remedy}"
    )
