"""The CUDA back end. With TRITON_INTERPRET=1 it runs the same kernels, buckets and steps on the CPU."""

import itertools
import sys
import textwrap
from bisect import bisect_left
from collections.abc import Callable

import torch
import triton

from ...batch import Batch, Capacity, Result
from ...errors import StartupError
from ...options import BackendOptions
from ...program.ops import Experts
from ...program.program import Program
from ..capacity import plan_capacity
from ..resources import free_memory
from .graphs import Graph, PinnedStep, bucket_sizes, capture
from .launch import AMPERE, Card
from .lowering.attention import floats_of_partials
from .lowering.step import Lowering
from .memory import Memory, cache_layout
from .selfcheck import SelfCheck
from .tiles import Tiling

OLDEST_CAPABILITY = 75
MAX_ROWS = 2048
MAX_SAMPLES = 256
RESERVED_BYTES = 256 << 20  # for graphs, compiled kernels and small workspaces


class CudaBackend:
    overlaps = True

    def __init__(self, program: Program, options: BackendOptions) -> None:
        is_interpreted = triton.knobs.runtime.interpret
        device = torch.device("cpu") if is_interpreted else torch.device("cuda", torch.cuda.current_device())
        card = Card.of(device)
        if card.capability < OLDEST_CAPABILITY:
            raise StartupError("the tuned kernels need a T4 or a newer card: use --backend reference")
        dtype = choose_dtype(program, options, card)
        self.capacity = choose_capacity(program, options, dtype, free_memory(device, options))
        # The interpreter would take minutes over it, and its tests do this check themselves.
        check = None if is_interpreted else SelfCheck.of(program, self.capacity, device, options.quantize)

        self.memory = Memory(program, self.capacity, dtype, options, device)
        self.memory.load_weights()
        self.cache = self.memory.cache
        self.card = card
        # One is written while the card runs the other.
        self.pinned_steps = itertools.cycle([PinnedStep(self.memory), PinnedStep(self.memory)])
        self.buckets = bucket_sizes(self.capacity.max_rows)
        self.graphs: dict[tuple[int, bool], Graph] = {}  # by bucket, and whether it is the encoder's
        self.start(check)

    def start(self, check: SelfCheck | None) -> None:
        """Capture the graphs, with the safe tiles if the usual ones fail on this card."""
        fault = self._try_tiles(check, is_safe=False)
        if fault is None:
            return
        print(f"On this card {fault}. Trying the safe tiles, which are slower for long prompts.", file=sys.stderr)
        if fault := self._try_tiles(check, is_safe=True):
            raise StartupError(f"on this card {fault}, with the safe tiles too: use --backend reference")

    def _try_tiles(self, check: SelfCheck | None, is_safe: bool) -> str | None:
        """What is wrong with them, if anything."""
        try:
            self.lowering = Lowering(self.memory, Tiling(self.card, self.memory.dtype, is_safe))
            self.capture_graphs()
            return check.find_fault(self) if check else None
        except (triton.TritonError, RuntimeError) as error:  # from the compiler, and from the card
            return f"a kernel fails ({one_line(error)})"

    def capture_graphs(self) -> None:
        self.memory.clear_step()  # a capture first runs the kernels
        stages = [encodes for encodes in (False, True) if self.memory.program.stage(encodes)]
        for bucket, encodes in itertools.product(self.buckets, stages):
            self.graphs[bucket, encodes] = capture(self.lowering.launches(bucket, encodes), self.memory.device)

    def read_output(self, count: int) -> torch.Tensor:
        """The logits or vectors of the last step's first samples."""
        return self.memory.rows_of(self.memory.program.output)[:count].to("cpu", copy=True)

    def launch(self, batch: Batch, bucket: int | None = None) -> Callable[[], Result]:
        self.cache.make_copies(batch)
        bucket = bucket or self.buckets[bisect_left(self.buckets, len(batch.tokens))]
        planner = self.lowering.attention.planner
        return next(self.pinned_steps).run(batch, bucket, planner, self.graphs[bucket, batch.encodes])


def one_line(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300)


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
        cache_layout(program, options, dtype),
        item_size=dtype.itemsize,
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
    num_floats = 2 * max_rows * row_width + MAX_SAMPLES * sample_width + context * rope_width
    return torch.float32.itemsize * (num_floats + floats_of_partials(program))
