"""The simple ops, whose every task is one row of the output."""

from ..jit import inlined, kernel
from ..simd.records import Record
from ..simd.target import LANES
from ..simd.vectors import load, splat, store
from .functions import activate, copy, normalize
from .records import Matrix, NormVectors, Step, row_of


class ElementwiseOp(Record):
    x: Matrix
    y: Matrix
    width: int
    activation: int
    factor: Matrix
    is_one_factor: bool  # for a whole row
    scale: float
    addend: Matrix


@kernel
def elementwise(op: ElementwiseOp, row: int) -> None:
    x = row_of(op.x, row)
    y = row_of(op.y, row)
    factors = row_of(op.factor, row)
    addends = row_of(op.addend, row)
    for at in range(0, op.width, LANES):
        result = activate(load(x + at), op.activation)
        if op.factor.start:
            result *= splat(factors[0]) if op.is_one_factor else load(factors + at)
        result *= op.scale
        if op.addend.start:
            result += load(addends + at)
        store(y + at, result)


class NormalizeOp(Record):
    x: Matrix
    y: Matrix
    width: int
    norm: NormVectors
    addend: Matrix


@inlined
def normalize_row(op: NormalizeOp, row: int) -> None:
    y = normalize(row_of(op.x, row), row_of(op.y, row), op.width, op.norm, 0)
    if op.addend.start:
        addends = row_of(op.addend, row)
        for at in range(0, op.width, LANES):
            store(y + at, load(y + at) + load(addends + at))


class SelectOp(Record):
    x: Matrix
    y: Matrix
    width: int


@inlined
def select(op: SelectOp, step: Step, sample: int) -> None:
    copy(row_of(op.x, step.sample_rows[sample]), row_of(op.y, sample), op.width)


class PoolOp(Record):
    x: Matrix
    y: Matrix
    width: int
    mean: bool


@inlined
def pool(op: PoolOp, step: Step, sample: int) -> None:
    """An input's sampled row is its last."""
    last_row = step.sample_rows[sample]
    length = step.positions[last_row] + 1
    first_row = last_row + 1 - length
    count = length if op.mean else 1
    for at in range(0, op.width, LANES):
        sums = splat(0.0)
        for row in range(first_row, first_row + count):
            sums += load(row_of(op.x, row) + at)
        store(row_of(op.y, sample) + at, sums / count)
