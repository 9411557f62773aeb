"""The CPU back end: owns the memory, and hands each batch to the threads."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ...arithmetic import round_up
from ...batch import MAX_TOP_LOGPROBS, Batch, Result
from ...errors import StartupError
from ...options import BackendOptions
from ...program.int8 import GROUP
from ...program.program import Program
from ..resources import available_cores, free_memory, plan_capacity
from .cache import block_layout
from .kernels import attention, sampling
from .kernels.codes import FACTOR_FLOATS, MOST_BLOCK_ROWS
from .kernels.records import Step
from .kernels.sampling import Edit
from .kernels.step import FEW_ROWS, Workspace, work
from .kernels.tiles import STRIP
from .lowering import Lowering, stride_of
from .memory import allocate
from .packing import PackedWeights
from .simd.codes import SLICE
from .simd.pointers import NULL, Pointer
from .simd.target import IS_SUPPORTED, LANES
from .table import as_array
from .team import Team

MEAN_LOW_BYTE = 127
PAGE_FLOATS = 1024


class CpuBackend:
    overlaps = False

    def __init__(self, program: Program, options: BackendOptions) -> None:
        if not IS_SUPPORTED:
            raise StartupError("this CPU lacks FMA or F16C, which the tuned kernels need: use --backend reference")
        self.has_decoder = bool(program.decoder)
        in_integers = options.dtype != "float32"
        weight_dtype = choose_weight_dtype(options)
        layouts, block_stride = block_layout(program, in_integers)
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
        weights = PackedWeights(program, weight_dtype)
        self.has_low_bytes = weight_dtype == torch.int16
        self.capacity = replace(capacity, has_rough_steps=self.has_low_bytes and not weights.coded)
        # For a step that does not read the low bytes: int8 has none, and a rough step takes their mean.
        stand_in = MEAN_LOW_BYTE if self.has_low_bytes else 0
        self.stand_in_bytes = Pointer.to(np.full(2 * LANES, stand_in, np.int8))
        self.low_bytes = weights.start + weights.planes.shape[1] if self.has_low_bytes else NULL

        cache_dtype = torch.int32 if in_integers else torch.float32
        self.cache = allocate(capacity.num_blocks * block_stride, cache_dtype).view(capacity.num_blocks, -1)
        history = allocate(capacity.num_blocks * LANES, torch.int32).view(capacity.num_blocks, -1)
        self.paged_arrays = [self.cache.numpy(), history.numpy()]
        self.edits = np.zeros(capacity.max_samples, Edit.dtype)
        self.edits_address = self.edits.ctypes.data
        self.result = Result(
            tokens=np.zeros(capacity.max_samples, np.int32),
            logprobs=np.zeros(capacity.max_samples, np.float32),
            top_tokens=np.zeros((capacity.max_samples, MAX_TOP_LOGPROBS), np.int32),
            top_logprobs=np.zeros((capacity.max_samples, MAX_TOP_LOGPROBS), np.float32),
        )
        self.lowering = Lowering(program, capacity, weights, layouts, history, self.result)
        self.step = np.zeros(1, Step.dtype)
        self.team = self._start_team(program, weights, options.threads or available_cores())
        self.team.work(0)  # an empty step, to compile the kernels or load them
        work.write_checksums()

    def _start_team(self, program: Program, weights: PackedWeights, num_threads: int) -> Team:
        private_input_at, scratch_stride = plan_scratch(program, self.capacity.max_context)
        self.scratch = allocate(num_threads * scratch_stride, torch.float32)
        self.tilings = as_array(list(self.lowering.tilings.values()))
        workspace = Workspace(
            entries=self.lowering.table.packed_entries.ctypes.data,
            tilings=self.tilings.ctypes.data,
            num_tilings=len(self.tilings),
            scratch=Pointer.to(self.scratch),
            scratch_stride=scratch_stride,
            private_input_at=private_input_at,
        )
        self.workspace = as_array([workspace])
        addresses = self.workspace.ctypes.data, self.step.ctypes.data
        run = partial(work.compiled, *addresses, weights.start, Pointer.to(self.cache))
        return Team(num_threads, run, first_unmapped=self.cache.data_ptr())

    def launch(self, batch: Batch) -> Callable[[], Result]:
        for source, target in batch.copies:
            for array in self.paged_arrays:
                array[target] = array[source]
        self._write_step(batch)
        self._write_edits(batch)
        self._map_next_blocks(batch)
        self.team.run()

        count = len(batch.sample_rows)
        if not self.has_decoder:
            return partial(Result.of_vectors, self.lowering.output[:count].numpy())
        return partial(self.result.first, count)

    def _write_step(self, batch: Batch) -> None:
        decoder_start = self.lowering.num_encoder_entries
        reads_low_bytes = self.has_low_bytes and not batch.is_rough
        self.step[0] = Step(
            first_op=0 if batch.encodes else decoder_start,
            end_op=decoder_start if batch.encodes else len(self.lowering.table),
            num_rows=len(batch.tokens),
            num_sequences=len(batch.sequence_starts) - 1,
            num_samples=len(batch.sample_rows),
            num_table_entries=len(batch.block_tables),
            tokens=Pointer.to(batch.tokens),
            positions=Pointer.to(batch.positions),
            table_starts=Pointer.to(batch.table_starts),
            block_tables=Pointer.to(batch.block_tables),
            sequence_starts=Pointer.to(batch.sequence_starts),
            input_lengths=Pointer.to(batch.input_lengths),
            sample_rows=Pointer.to(batch.sample_rows),
            targets=Pointer.to(batch.targets),
            sampling=batch.sampling.ctypes.data,
            edits=self.edits_address,
            low_bytes=self.low_bytes if reads_low_bytes else self.stand_in_bytes,
            low_pace=int(reads_low_bytes),
        ).as_tuple()

    def _write_edits(self, batch: Batch) -> None:
        self.edits[: len(batch.sample_rows)] = 0
        for index, bias in batch.biases.items():
            self.edits[index] = Edit(len(bias.tokens), Pointer.to(bias.tokens), Pointer.to(bias.values)).as_tuple()
        for index, mask in batch.masks.items():
            self.edits["mask"][index] = mask.ctypes.data

    def _map_next_blocks(self, batch: Batch) -> None:
        """New blocks are given out in order, and a step's worth of them is kept ready."""
        blocks_in_step = self.capacity.max_rows // LANES + 1
        count = min(int(batch.block_tables.max()) + 1 + blocks_in_step, self.capacity.num_blocks)
        block_bytes = self.paged_arrays[0].strides[0]
        self.team.expect_writes(self.cache.data_ptr() + count * block_bytes)


def choose_weight_dtype(options: BackendOptions) -> torch.dtype:
    if options.quantize == "int8":
        return torch.int8
    return torch.float32 if options.dtype == "float32" else torch.int16


def plan_scratch(program: Program, context: int) -> tuple[int, int]:
    """Where a thread's own copy of a product's input starts, and how many floats the thread needs for any op."""
    deepest = round_up(max(weight.depth for weight in program.weights), GROUP)
    # It lies past a normed row and a reordered slice of it, or past a task's sums and factors.
    private_input_at = max(deepest + SLICE, MOST_BLOCK_ROWS * STRIP + FACTOR_FLOATS)
    for_products = private_input_at + FEW_ROWS * deepest
    for_attention = [attention.scratch_size(context, spec.head_size) for spec in program.cache_layers]
    for_sampler = sampling.SCRATCH_ROWS * stride_of(program.output.width)
    return private_input_at, round_up(max(for_products, for_sampler, *for_attention), PAGE_FLOATS)
