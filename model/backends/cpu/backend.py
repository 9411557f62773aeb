"""The CPU back end: owns the memory, and hands each batch to the threads."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from ...batch import MAX_TOP_LOGPROBS, Batch, Result
from ...errors import StartupError
from ...options import BackendOptions
from ...program.builder import Program
from ..resources import available_cores, free_memory, plan_capacity
from .integers import ACTIVATION_NORM, FEW_ROWS, GROUP
from .lowering import Lowering, stride_of
from .memory import allocate
from .pages import page_layout
from .simd import LANES, SUPPORTED, TILE_ROWS, Pointer
from .step import work
from .tables import EDIT, STEP
from .threads import Team
from .tiles import STRIP

BATCH_ARRAYS = [
    "tokens",
    "positions",
    "table_starts",
    "block_tables",
    "sequence_starts",
    "sample_rows",
    "sampling",
    "targets",
]


def pointer_to(tensor: torch.Tensor) -> Pointer:
    return Pointer(tensor.data_ptr(), str(tensor.dtype).removeprefix("torch."), tensor)


def plan_scratch(program: Program, context: int) -> tuple[int, int]:
    """Where a thread's own copy of a product's input starts, and how many floats the thread needs for any op."""
    deepest = -(-max(weight.depth for weight in program.weights) // GROUP) * GROUP
    private_at = max(deepest, TILE_ROWS * STRIP)  # past a normed row, or a tile's sums
    for_attention = 2 * TILE_ROWS * (context + program.head_size + 2 * GROUP)  # scores, then their int16s
    most = max(private_at + FEW_ROWS * deepest, for_attention, 3 * stride_of(program.logits))
    return private_at, -(-most // 1024) * 1024


class CpuBackend:
    overlaps = False

    def __init__(self, program: Program, options: BackendOptions) -> None:
        if not SUPPORTED:
            raise StartupError("this CPU lacks FMA or F16C, which the tuned kernels need: use --backend reference")
        in_integers, is_int8 = options.dtype != "float32", options.quantize == "int8"
        layout = page_layout(program.head_size, in_integers)
        # An odd number of pages to a block spreads a head's pages over the sets of the CPU's cache.
        block_stride = (program.num_layers * program.num_kv_heads | 1) * layout["page_size"]
        capacity = plan_capacity(
            program,
            options,
            item_size=2 if in_integers else 4,
            block_bytes=4 * block_stride,
            block_size=LANES,
            max_rows=288,
            max_samples=128,
            free_bytes=free_memory(torch.device("cpu"), options),
            cache_share=0.25,
        )
        self.capacity = replace(capacity, has_rough_steps=in_integers and not is_int8)
        weight_dtype = torch.int8 if is_int8 else torch.int16 if in_integers else torch.float32
        self.lowering = Lowering(program, capacity, weight_dtype)
        # Where a step finds the weights' low bytes, and whether it moves on through them. A rough one takes their mean.
        self.stand_ins = np.full(2 * LANES, 0 if is_int8 else 127, np.uint8)
        self.rough_bytes = self.real_bytes = self.stand_ins.ctypes.data, False
        if self.capacity.has_rough_steps:
            self.real_bytes = self.lowering.weights[1].data_ptr(), True
        num_threads = options.threads or available_cores()

        cache_dtype = torch.int32 if in_integers else torch.float32
        self.cache = allocate(capacity.num_blocks * block_stride, cache_dtype).view(capacity.num_blocks, -1)
        self.history = allocate(capacity.num_blocks * LANES, torch.int32).view(capacity.num_blocks, -1)
        self.paged = [tensor.numpy() for tensor in (self.cache, self.history)]
        rotations = program.rotations(capacity.max_context)
        self.rotations = None if rotations is None else F.pad(rotations.flatten(), (0, LANES))
        private_at, scratch_floats = plan_scratch(program, capacity.max_context)
        self.scratch = allocate(num_threads * scratch_floats, torch.float32)
        self.tiles = np.zeros(capacity.max_rows * program.num_heads + 1, np.int32)
        self.edits = np.zeros(capacity.max_samples, EDIT)
        shapes = [capacity.max_samples, (capacity.max_samples, MAX_TOP_LOGPROBS)]
        self.result = Result(*(np.zeros(shape, dtype) for shape in shapes for dtype in (np.int32, np.float32)))
        self.vectors = None if program.task == "generate" else self.lowering.logits.numpy()[:, : program.logits.width]

        steps = np.zeros(1, STEP)
        self.step = steps[0]
        for name, value in {
            "num_heads": program.num_heads,
            "num_kv_heads": program.num_kv_heads,
            "head_size": program.head_size,
            **layout,
            "private_at": private_at,
            "plane_size": self.lowering.weights.shape[1],
            "block_stride": block_stride,
            "rotations": 0 if self.rotations is None else self.rotations.data_ptr(),
            "activation_norm": ACTIVATION_NORM >> is_int8,  # a group of int8 weights may have twice the usual norm
            "history": self.history.data_ptr(),
            "scratch": self.scratch.data_ptr(),
            "scratch_stride": 4 * scratch_floats,
            "tiles": self.tiles.ctypes.data,
            "edits": self.edits.ctypes.data,
            "sampled": self.result.tokens.ctypes.data,
            "logprobs": self.result.logprobs.ctypes.data,
            "top_tokens": self.result.top_tokens.ctypes.data,
            "top_logprobs": self.result.top_logprobs.ctypes.data,
        }.items():
            self.step[name] = value
        pointers = pointer_to(self.lowering.weights), pointer_to(self.cache)
        run_step = partial(work.compiled, self.lowering.table, steps, *pointers)
        self.team = Team(num_threads, run_step, self.cache.data_ptr())
        self.team.work(0)  # an empty step, to compile the kernels or load them
        work.write_checksums()

    def launch(self, batch: Batch) -> Callable[[], Result]:
        for source, target in batch.copies:
            for blocks in self.paged:
                blocks[target] = blocks[source]
        step, count = self.step, len(batch.sample_rows)
        step["num_rows"], step["num_sequences"], step["num_samples"] = (
            len(batch.tokens),
            len(batch.sequence_starts) - 1,
            count,
        )
        step["num_blocks"] = len(batch.block_tables)
        step["low_bytes"], step["low_pace"] = self.rough_bytes if batch.is_rough else self.real_bytes
        split = self.lowering.num_encoder_ops
        step["first_op"], step["last_op"] = (0, split) if batch.encodes else (split, len(self.lowering.table))
        step["input_lengths"] = 0 if batch.input_lengths is None else batch.input_lengths.ctypes.data
        for name in BATCH_ARRAYS:
            step[name] = getattr(batch, name).ctypes.data
        self.edits[:count] = 0
        for index, bias in batch.biases.items():
            self.edits[index] = len(bias.tokens), bias.tokens.ctypes.data, bias.values.ctypes.data, 0
        for index, mask in batch.masks.items():
            self.edits["mask"][index] = mask.ctypes.data
        self._map_next_blocks(batch)
        self.team.run()
        if self.vectors is not None:
            return partial(Result.of_vectors, self.vectors[:count])
        return lambda: Result(*(array[:count] for array in self.result[:4]))

    def _map_next_blocks(self, batch: Batch) -> None:
        """New blocks are given out in order, and a step's worth of them is kept ready."""
        cache, capacity = self.paged[0], self.capacity
        count = min(int(batch.block_tables.max()) + 2 + capacity.max_rows // LANES, capacity.num_blocks)
        self.team.expect_writes(self.cache.data_ptr() + count * cache.strides[0])
