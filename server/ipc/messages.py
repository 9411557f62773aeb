"""The messages between the HTTP process and its children.

| Child     | Is sent                        | Answers                                    |
|-----------|--------------------------------|--------------------------------------------|
| Engine    | RequireCuda, if at all         | None, or a StartupError                    |
|           | One Load                       | A Loaded for each model, or a StartupError |
|           | Then lists of Request, Aborts  | Reports                                    |
| Inspector | Inspect                        | Inspected                                  |
"""

from collections import Counter
from dataclasses import dataclass

from ...model.batch import Capacity, Task
from ...model.checkpoint.locate import Source
from ...model.options import BackendOptions, Quantization
from ..engine.protocol import Update
from ..logs import LogFormat

Tally = Counter[tuple[int, str]]  # by the model's index and the metric's name


@dataclass(frozen=True)
class RequireCuda:
    """Asks whether CUDA starts. It cannot wait for Load, which takes downloads to write."""


@dataclass(frozen=True)
class Load:
    """What the engine is to serve."""

    sources: list[Source]
    options: BackendOptions
    speculate: bool
    draft: Source | None  # for the first model
    log_format: LogFormat


@dataclass(frozen=True)
class Loaded:
    """What the HTTP process needs to know about a model, and only the engine can tell."""

    backend: str
    vocab_size: int
    capacity: Capacity
    wanted_context: int  # more than the capacity's if that had to shrink
    task: Task
    output_width: int
    start_token: int | None
    num_layers: int
    num_heads: int
    quantize: Quantization


@dataclass(frozen=True)
class Abort:
    ids: list[int]  # of requests


@dataclass(frozen=True)
class Report:
    """Sent at least once a second while the engine works, and whenever it falls idle."""

    updates: list[Update]
    levels: Tally  # gauges, as they are now
    counts: Tally  # what the counters have gained since the last Report


@dataclass(frozen=True)
class Inspect:
    folder: str  # of the model
    tokens: list[int]
    layer: int
    head: int
    quantize: Quantization
    max_context: int  # as served, which LongRoPE depends on


@dataclass(frozen=True)
class Inspected:
    attention: list[list[float]]  # [query][key]
    lens: list[tuple[int, float]]  # for each layer, its likeliest next token and that token's probability
