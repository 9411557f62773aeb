"""The CPU back end: owns the memory, and hands each batch to the threads."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from redpoll.model.backends.cpu.lowering import Lowering, stride_of
from redpoll.model.backends.cpu.memory import allocate
from redpoll.model.backends.cpu.simd import LANES, SUPPORTED, TILE_ROWS, Pointer
from redpoll.model.backends.cpu.step import work
from redpoll.model.backends.cpu.tables import EDIT, STEP
from redpoll.model.backends.cpu.threads import Team
from redpoll.model.backends.resources import available_cores, free_memory, plan_capacity
from redpoll.model.batch import MAX_TOP_LOGPROBS, Batch, Result
from redpoll.model.errors import StartupError
from redpoll.model.options import BackendOptions
from redpoll.model.program import Program

BATCH_ARRAYS = ["tokens", "positions", "tables", "blocks", "starts", "sample_rows", "sampling", "targets"]


def pointer_to(tensor: torch.Tensor) -> Pointer:
    return Pointer(tensor.data_ptr(), str(tensor.dtype).removeprefix("torch."))


class CpuBackend:
    overlaps = False

    def __init__(self, program: Program, options: BackendOptions) -> None:
        if not SUPPORTED:
            raise StartupError("this CPU lacks FMA or F16C, which the tuned kernels need: use --backend reference")
        cache_dtype = torch.float32 if options.dtype == "float32" else torch.float16
        stays_bf16 = options.dtype != "float32" and program.is_bfloat16
        self.capacity = capacity = plan_capacity(
            program,
            options,
            item_size=cache_dtype.itemsize,
            block_size=LANES,
            max_rows=288,
            max_samples=128,
            free_bytes=free_memory(torch.device("cpu"), options),
            cache_share=0.25,
        )
        weight_dtype = torch.int8 if options.quantize == "int8" else torch.bfloat16 if stays_bf16 else cache_dtype
        self.lowering = Lowering(program, capacity, weight_dtype)
        num_threads = options.threads or available_cores()

        padded_head = -(-program.head_size // LANES) * LANES
        head_stride = (program.head_size + padded_head) * LANES
        # An odd number of heads to a block spreads a head's blocks over the sets of the CPU's cache.
        block_stride = (program.num_layers * program.num_kv_heads | 1) * head_stride
        self.cache = allocate(capacity.num_blocks * block_stride, cache_dtype).view(capacity.num_blocks, -1)
        self.history = allocate(capacity.num_blocks * LANES, torch.int32).view(capacity.num_blocks, -1)
        self.paged = [tensor.numpy() for tensor in (self.cache, self.history)]
        rotations = program.rotations(capacity.max_context)
        self.rotations = None if rotations is None else F.pad(rotations.flatten(), (0, LANES))
        attention_floats = TILE_ROWS * (capacity.max_context + padded_head + 4 * LANES)
        scratch_floats = -(-max(attention_floats, 3 * stride_of(program.logits)) // 1024) * 1024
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
            "key_size": program.head_size * LANES,
            "head_stride": head_stride,
            "block_stride": block_stride,
            "rotations": 0 if self.rotations is None else self.rotations.data_ptr(),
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
        self.team = Team(num_threads, partial(work, self.lowering.table, steps, *pointers))
        self.team.work(0)  # an empty step, to compile the kernels or load them

    def launch(self, batch: Batch) -> Callable[[], Result]:
        for source, target in batch.copies:
            for blocks in self.paged:
                blocks[target] = blocks[source]
        step, count = self.step, len(batch.sample_rows)
        step["num_rows"], step["num_sequences"], step["num_samples"] = len(batch.tokens), len(batch.starts) - 1, count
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
        self.team.run()
        if self.vectors is not None:
            return partial(Result.of_vectors, self.vectors[:count])
        return lambda: Result(*(array[:count] for array in self.result[:4]))
