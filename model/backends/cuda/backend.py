"""The CUDA back end. With TRITON_INTERPRET=1 it runs the same kernels, buckets and steps on the CPU."""

import itertools
import sys
from bisect import bisect_left
from collections.abc import Callable

import torch
import triton

from ...batch import Batch, Capacity, Result
from ...errors import StartupError
from ...options import BackendOptions
from ...program.ops import Experts
from ...program.program import Program
from ..resources import free_memory, has_gpu, plan_capacity
from .graphs import Graph, PinnedStep, bucket_sizes, capture
from .launch import AMPERE, Card
from .lowering import Lowering
from .memory import BLOCK_SIZE, Memory
from .selfcheck import SelfCheck

OLDEST_CAPABILITY = 75
MAX_ROWS = 2048
MAX_SAMPLES = 256
RESERVED_BYTES = 256 << 20  # for graphs, compiled kernels and small workspaces


class CudaBackend:
    overlaps = True

    def __init__(self, program: Program, options: BackendOptions) -> None:
        is_interpreted = triton.knobs.runtime.interpret
        if not (is_interpreted or has_gpu()):
            raise StartupError("torch sees no NVIDIA GPU: check the driver and torch's build, or use --backend cpu")
        device = torch.device("cpu") if is_interpreted else torch.device("cuda", torch.cuda.current_device())
        card = Card.of(device)
        if card.capability < OLDEST_CAPABILITY:
            raise StartupError("the tuned kernels need a T4 or a newer card: use --backend reference")
        dtype = choose_dtype(program, options, card)
        self.capacity = choose_capacity(program, options, dtype, free_memory(device, options))
        # The interpreter would take minutes over it, and its tests do this check themselves.
        check = None if is_interpreted else SelfCheck(program, self.capacity, device, options.quantize)

        self.memory = Memory(program, self.capacity, dtype, quantized=options.quantize == "int8", device=device)
        self.memory.load_weights()
        self.cache = self.memory.cache
        self.lowering = Lowering(self.memory, card)
        # One is written while the card runs the other.
        self.pinned_steps = itertools.cycle([PinnedStep(self.memory), PinnedStep(self.memory)])
        self.buckets = bucket_sizes(self.capacity.max_rows)
        self.graphs: dict[tuple[int, bool], Graph] = {}  # by bucket, and whether it is the encoder's
        self.capture_graphs(one_tile=False)
        if check:
            self.verify(check)

    def capture_graphs(self, one_tile: bool) -> None:
        for name in ("positions", "samples"):  # a capture first runs the kernels: give them only padding
            self.memory.inputs[name].fill_(-1)
        stages = [encodes for encodes in (False, True) if self.memory.program.stage(encodes)]
        for bucket, encodes in itertools.product(self.buckets, stages):
            launches = self.lowering.launches(bucket, one_tile, encodes)
            self.graphs[bucket, encodes] = capture(launches, self.memory.device)

    def verify(self, check: SelfCheck) -> None:
        check.compare_with_reference(self.launch)
        if check.buckets_agree(self.launch, self.buckets):
            return
        print("On this card a tile's shape changes its bits, so all steps use one shape.", file=sys.stderr)
        self.capture_graphs(one_tile=True)
        check.compare_with_reference(self.launch)
        if not check.buckets_agree(self.launch, self.buckets):
            raise StartupError("the tuned kernels do not repeat their results on this card: use --backend reference")

    def launch(self, batch: Batch, bucket: int | None = None) -> Callable[[], Result]:
        for source, target in batch.copies:
            self.memory.cache[target] = self.memory.cache[source]
            self.memory.history[target] = self.memory.history[source]
        bucket = bucket or self.buckets[bisect_left(self.buckets, len(batch.tokens))]
        return next(self.pinned_steps).run(batch, bucket, self.graphs[bucket, batch.encodes])


def choose_dtype(program: Program, options: BackendOptions, card: Card) -> torch.dtype:
    """Of the products' operands."""
    if options.dtype == "float32":
        return torch.float32
    if program.is_bfloat16 and card.capability >= AMPERE:
        return torch.bfloat16
    return torch.float32 if program.overflows_float16 else torch.float16


def choose_capacity(program: Program, options: BackendOptions, dtype: torch.dtype, free_bytes: int) -> Capacity:
    max_rows = options.step_tokens or MAX_ROWS
    return plan_capacity(
        program,
        options,
        item_size=dtype.itemsize,
        block_size=BLOCK_SIZE,
        max_rows=max_rows,
        max_samples=MAX_SAMPLES,
        free_bytes=max(free_bytes - bytes_of_buffers(program, max_rows, options) - RESERVED_BYTES, 0),
        cache_share=1.0,
    )


def bytes_of_buffers(program: Program, max_rows: int, options: BackendOptions) -> int:
    """An upper bound on what a Program needs beside its weights and cache."""
    owners = set(program.assign_buffers().values())
    row_width = sum(value.width for value in owners if not value.selected)
    row_width += max((op.top_k * op.ups[0].width for op in program.ops if isinstance(op, Experts)), default=0)
    sample_width = sum(value.width for value in owners if value.selected) + program.vocab_size  # the sampler's scratch
    rope_width = sum(rope.width for rope in {spec.rope for spec in program.cache_layers} if rope)
    context = options.max_context or program.max_positions
    # A buffer of rows may be there in two types.
    return torch.float32.itemsize * (2 * max_rows * row_width + MAX_SAMPLES * sample_width + context * rope_width)
