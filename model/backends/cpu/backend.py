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
from ...program.ops import Convolve, Recurrent
from ...program.program import Program
from ..cache import Cache
from ..capacity import plan_capacity, wanted_context
from ..resources import available_cores, free_memory
from .cache import cache_layout, start_of
from .kernels import attention, convolution, delta_rule, sampling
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
        layout = cache_layout(program, wanted_context(program, options), in_integers)
        capacity = plan_capacity(
            program,
            options,
            layout,
            item_size=2 if in_integers else 4,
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
        self.cache = Cache.allocate(layout, capacity, cache_dtype, allocate)
        self.arrays = Cache(*(tensor.numpy() for tensor in self.cache))  # torch would copy on threads of its own
        self.regions = [self.arrays.blocks, self.arrays.window_blocks, self.arrays.states]
        self.edits = np.zeros(capacity.max_samples, Edit.dtype)
        self.edits_address = self.edits.ctypes.data
        self.result = Result(
            tokens=np.zeros(capacity.max_samples, np.int32),
            logprobs=np.zeros(capacity.max_samples, np.float32),
            top_tokens=np.zeros((capacity.max_samples, MAX_TOP_LOGPROBS), np.int32),
            top_logprobs=np.zeros((capacity.max_samples, MAX_TOP_LOGPROBS), np.float32),
        )
        self.lowering = Lowering(program, capacity, weights, layout, self.cache, self.result)
        self.attends_on_samples = program.attends_on_samples
        self.steps = np.zeros(2, Step.dtype)  # of all rows, and of the sampled ones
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
        addresses = self.workspace.ctypes.data, self.steps.ctypes.data
        run = partial(work.compiled, *addresses, weights.start, start_of(self.cache))
        return Team(num_threads, run, [region.ctypes.data for region in self.regions])

    def launch(self, batch: Batch) -> Callable[[], Result]:
        self.arrays.make_copies(batch)
        self.lowering.rotations.cover(int(batch.positions.max()))
        self.steps[0] = self._step_of(batch).as_tuple()
        if self.attends_on_samples:
            samples = batch.of_samples()
            self.steps[1] = self._step_of(samples).as_tuple()
        self._write_edits(batch)
        self._map_next_blocks(batch)
        self.team.run()

        count = len(batch.sample_rows)
        if not self.has_decoder:
            return partial(Result.of_vectors, self.lowering.output[:count].numpy())
        return partial(self.result.first, count)

    def _step_of(self, batch: Batch) -> Step:
        decoder_start = self.lowering.num_encoder_entries
        reads_low_bytes = self.has_low_bytes and not batch.is_rough
        block_tables = Pointer.to(batch.block_tables)
        return Step(
            first_op=0 if batch.encodes else decoder_start,
            end_op=decoder_start if batch.encodes else len(self.lowering.table),
            num_rows=len(batch.tokens),
            num_sequences=len(batch.sequence_starts) - 1,
            num_samples=len(batch.sample_rows),
            num_table_entries=len(batch.block_tables),
            tokens=Pointer.to(batch.tokens),
            positions=Pointer.to(batch.positions),
            table_starts=Pointer.to(batch.table_starts),
            block_tables=block_tables,
            window_tables=Pointer.to(batch.window_tables) or block_tables,
            sequence_starts=Pointer.to(batch.sequence_starts),
            input_lengths=Pointer.to(batch.input_lengths),
            state_sources=Pointer.to(batch.states.sources) if batch.states else NULL,
            state_targets=Pointer.to(batch.states.targets) if batch.states else NULL,
            sample_rows=Pointer.to(batch.sample_rows),
            targets=Pointer.to(batch.targets),
            sampling=batch.sampling.ctypes.data,
            edits=self.edits_address,
            low_bytes=self.low_bytes if reads_low_bytes else self.stand_in_bytes,
            low_pace=int(reads_low_bytes),
        )

    def _write_edits(self, batch: Batch) -> None:
        self.edits[: len(batch.sample_rows)] = 0
        for index, bias in batch.biases.items():
            self.edits[index] = Edit(len(bias.tokens), Pointer.to(bias.tokens), Pointer.to(bias.values)).as_tuple()
        for index, mask in batch.masks.items():
            self.edits["mask"][index] = mask.ctypes.data

    def _map_next_blocks(self, batch: Batch) -> None:
        """New blocks are given out in order, and a step's worth of them is kept ready."""
        blocks_in_step = self.capacity.max_rows // LANES + 1
        counts = [
            int(batch.block_tables.max()) + 1 + blocks_in_step,
            int(batch.tables(slides=True).max()) + 1 + blocks_in_step if self.capacity.window else 0,
            int(batch.states.targets.max()) + 1 if batch.states else 0,
        ]
        for index, (region, count) in enumerate(zip(self.regions, counts, strict=True)):
            if count:
                self.team.expect_writes(index, region.ctypes.data + region[:count].nbytes)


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
    for_scans = map(scratch_of_scan, program.recurrences)
    return private_input_at, round_up(max(for_products, for_sampler, *for_attention, *for_scans), PAGE_FLOATS)


def scratch_of_scan(op: Recurrent) -> int:
    if isinstance(op, Convolve):
        return convolution.scratch_size(len(op.taps))
    return delta_rule.scratch_size(op.spec.key_size, op.spec.value_size)
