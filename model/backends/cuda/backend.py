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
from ...program.builder import Experts, Program
from ..resources import free_memory, has_gpu, plan_capacity
from .graphs import Courier, bucket_sizes, capture
from .launch import Card
from .lowering import BLOCK_SIZE, Lowering
from .selfcheck import SelfCheck


class CudaBackend:
    overlaps = True

    def __init__(self, program: Program, options: BackendOptions) -> None:
        interpreted = triton.knobs.runtime.interpret
        if not (interpreted or has_gpu()):
            raise StartupError("torch sees no NVIDIA GPU: check the driver and torch's build, or use --backend cpu")
        device = torch.device("cpu") if interpreted else torch.device("cuda", torch.cuda.current_device())
        card = Card.of(device)
        if card.capability < 75:
            raise StartupError("the tuned kernels need a T4 or a newer card: use --backend reference")
        dtype = choose_dtype(program, options, card)
        self.capacity = choose_capacity(program, options, dtype, free_memory(device, options))
        # The interpreter would take minutes over it, and its tests do this check themselves.
        check = None if interpreted else SelfCheck(program, self.capacity, device, options.quantize)

        self.lowering = Lowering(program, self.capacity, dtype, options.quantize == "int8", device, card)
        self.lowering.load_weights()
        self.cache = self.lowering.cache
        self.couriers = itertools.cycle([Courier(self.lowering), Courier(self.lowering)])
        self.buckets = bucket_sizes(self.capacity.max_rows)
        self.capture_graphs(one_tile=False)
        if check:
            self.verify(check)

    def capture_graphs(self, one_tile: bool) -> None:
        for name in ("positions", "samples"):  # a capture first runs the kernels: give them only padding
            self.lowering.inputs[name].fill_(-1)
        device = self.lowering.device
        stages = [encodes for encodes in (False, True) if self.lowering.program.stage(encodes)]
        launches = {
            (rows, each): self.lowering.launches(rows, one_tile, each) for rows in self.buckets for each in stages
        }
        self.graphs = {key: capture(launches[key], device) for key in launches}

    def verify(self, check: SelfCheck) -> None:
        check.compare_with_reference(self.launch)
        if not check.buckets_agree(self.launch, self.buckets):
            print("On this card a tile's shape changes its bits, so all steps use one shape.", file=sys.stderr)
            self.capture_graphs(one_tile=True)
            check.compare_with_reference(self.launch)
            if not check.buckets_agree(self.launch, self.buckets):
                raise StartupError(
                    "the tuned kernels do not repeat their results on this card: use --backend reference"
                )

    def launch(self, batch: Batch, bucket: int = 0) -> Callable[[], Result]:
        for source, target in batch.copies:
            for blocks in (self.cache, self.lowering.history):
                blocks[target] = blocks[source]
        bucket = bucket or self.buckets[bisect_left(self.buckets, len(batch.tokens))]
        return next(self.couriers).run(batch, bucket, self.graphs[bucket, batch.encodes])


def choose_dtype(program: Program, options: BackendOptions, card: Card) -> torch.dtype:
    if options.dtype == "float32":
        return torch.float32
    if program.is_bfloat16 and card.capability >= 80:
        return torch.bfloat16
    return torch.float32 if program.overflows_float16 else torch.float16


def choose_capacity(program: Program, options: BackendOptions, dtype: torch.dtype, free_bytes: int) -> Capacity:
    max_rows, max_samples = options.step_tokens or 2048, 256
    widths = [value.width for value in set(program.assign_buffers().values()) if not value.selected]
    widths += [max((op.top_k * op.ups[0].width for op in program.ops if isinstance(op, Experts)), default=0)]
    buffer_bytes = 4 * (2 * max_rows * sum(widths) + 2 * max_samples * program.vocab_size) + (256 << 20)
    return plan_capacity(
        program,
        options,
        item_size=dtype.itemsize,
        block_size=BLOCK_SIZE,
        max_rows=max_rows,
        max_samples=max_samples,
        free_bytes=max(free_bytes - buffer_bytes, 0),
        cache_share=1.0,
    )
