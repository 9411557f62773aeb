"""All that a Program keeps on the card: weights, cache, buffers, and a step's input and result."""

from collections import defaultdict
from functools import cache

import torch

from ...arithmetic import round_up
from ...batch import Capacity
from ...options import BackendOptions
from ...program.ops import Attend, Experts, Linear, Op, Select, Value, inputs
from ...program.program import Program
from ...program.weight import Weight
from ..cache import Cache, CacheLayout
from ..capacity import wanted_context
from ..progress import with_progress
from .coding import choose_coding, stacks_of
from .kernels import functions
from .packing import CardWeight
from .staging import RESULT, Layout, words_in

BLOCK_SIZE = functions.BLOCK_SIZE.value


def stride_of(width: int) -> int:
    return round_up(width, 16)


def cache_layout(program: Program, options: BackendOptions, dtype: torch.dtype) -> CacheLayout:
    return CacheLayout.of(program, wanted_context(program, options), BLOCK_SIZE, dtype.itemsize)


class Memory:
    """Its addresses never change, so that graphs can hold them."""

    def __init__(
        self, program: Program, capacity: Capacity, dtype: torch.dtype, options: BackendOptions, device: torch.device
    ) -> None:
        """`dtype` is that of the products' operands."""
        self.program = program
        self.capacity = capacity
        self.dtype = dtype
        self.device = device
        self.weights = self._allocate_weights(options)
        self.on_card = cache(lambda tensor: None if tensor is None else tensor.to(device))
        self.rotations = cache(lambda rope: rope.table(capacity.max_context).to(device))
        self.query_growth = cache(lambda growth: growth.factors(torch.arange(capacity.max_context)).to(device))
        self.key_heads = cache(lambda spec: spec.key_heads().to(device))
        self.workspaces: dict[object, torch.Tensor] = {}

        # float16 has three bits more than bfloat16, and is used wherever its range is enough.
        self.cache_dtype = dtype if dtype == torch.float32 or program.overflows_float16 else torch.float16
        self.cache_layout = cache_layout(program, options, dtype)
        self.cache = Cache.allocate(
            self.cache_layout, capacity, self.cache_dtype, lambda count, dtype: self._empty(count, dtype=dtype)
        )
        self.buffers = self._allocate_buffers()

        self.layout = Layout(capacity, program.vocab_size, program.attends_on_samples)
        self.words = self._empty(self.layout.size, dtype=torch.int32).zero_()
        self.inputs = {name: self.words[part] for name, part in self.layout.parts.items()}
        if program.decoder:
            self.results = self._empty(capacity.max_samples, words_in(RESULT), dtype=torch.int32).zero_()
        else:
            self.results = self.buffers[program.output].view(torch.int32)

    def load_weights(self) -> None:
        for weight in with_progress(self.weights):
            self.weights[weight].load(weight)

    def clear_step(self) -> None:
        """Leave a step that has only padding, and workspaces with no trace of an earlier one."""
        self.words.zero_()
        self.inputs["positions"].fill_(-1)
        self.inputs["sample_positions"].fill_(-1)
        self.inputs["samples"].fill_(-1)
        for workspace in self.workspaces.values():
            workspace.zero_()

    def rows_of(self, value: Value) -> torch.Tensor:
        return self.buffers[value.whole][:, value.start : value.start + value.width]

    def workspace(self, role: str, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """Memory that is needed only within one op, and that all ops share. It starts as zeros."""
        if (role, shape) not in self.workspaces:
            self.workspaces[role, shape] = self._empty(*shape, dtype=dtype).zero_()
        return self.workspaces[role, shape]

    def _allocate_weights(self, options: BackendOptions) -> dict[Weight, CardWeight]:
        weights: dict[Weight, CardWeight] = {}
        for stack in stacks_of(self.program):
            on_card = CardWeight.allocate(stack, choose_coding(stack, options), self.dtype, self.device)
            weights.update(zip(stack, on_card, strict=True))
        return weights

    def _allocate_buffers(self) -> dict[Value, torch.Tensor]:
        dtypes = self._value_dtypes()
        shared: dict[tuple[Value, torch.dtype], torch.Tensor] = {}
        buffers = {}
        for value, owner in self.program.assign_buffers().items():
            dtype = dtypes[value]
            if (owner, dtype) not in shared:
                rows = self.capacity.max_samples if value.selected else self.capacity.max_rows
                shared[owner, dtype] = self._empty(rows, stride_of(value.width), dtype=dtype).zero_()
            buffers[value] = shared[owner, dtype]
        return buffers

    def _value_dtypes(self) -> dict[Value, torch.dtype]:
        """A value that only goes straight into products is kept in their type. All else stays float32."""
        wanted: defaultdict[Value, set[torch.dtype]] = defaultdict(set)
        dtypes: dict[Value, torch.dtype] = {}

        def wanted_by(op: Op, field: str) -> torch.dtype:
            if field == "x" and (isinstance(op, Experts) or (isinstance(op, Linear) and not op.norm)):
                return self.dtype
            if isinstance(op, Attend):
                return self.cache_dtype
            return dtypes[op.out] if isinstance(op, Select) else torch.float32

        for op in reversed(self.program.ops):
            dtypes[op.out] = wanted[op.out].pop() if len(wanted[op.out]) == 1 else torch.float32
            for field, value in inputs(op).items():
                wanted[value.whole].add(wanted_by(op, field))
        return dtypes

    def _empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)
