"""What an operator may choose about how a model runs."""

from dataclasses import dataclass
from typing import Literal

BackendName = Literal["auto", "reference", "cpu", "cuda"]
DtypeName = Literal["auto", "float32"]
Quantization = Literal["none", "int8", "int4"]


@dataclass(frozen=True)
class BackendOptions:
    """None leaves a choice to the model, the machine or the back end."""

    backend: BackendName = "auto"
    dtype: DtypeName = "auto"
    quantize: Quantization = "none"
    max_context: int | None = None
    cache_tokens: int | None = None
    step_tokens: int | None = None
    threads: int | None = None
    gpu_memory_fraction: float = 0.9
    num_later_models: int = 0  # that will share the memory
    later_bytes: int = 0  # for their weights
    # Unlike max_context and cache_tokens, these give way to the model's limit and to the memory.
    context_cap: int | None = None
    cache_cap: int | None = None
