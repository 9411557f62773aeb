"""The records that most kernels read: the step's batch, and the parts that ops are made of."""

from ..jit import inlined
from ..simd.pointers import NULL, Bytes, Floats, Ints
from ..simd.records import Record
from ..simd.target import LANES


class Step(Record):
    """A Batch, whose fields batch.py explains, and how to run it."""

    first_op: int
    end_op: int
    num_rows: int
    num_sequences: int
    num_samples: int
    num_table_entries: int
    tokens: Ints
    positions: Ints
    table_starts: Ints
    block_tables: Ints
    window_tables: Ints
    sequence_starts: Ints
    input_lengths: Ints  # null if the model has no encoder
    state_sources: Ints  # null if no layer is recurrent
    state_targets: Ints
    sample_rows: Ints
    targets: Ints
    sampling: int  # the address of an array of SAMPLING
    edits: int  # the address of an array of sampling.Edit
    # The weights' low bytes. With a pace of 0, every weight gets the same stand-in for its own.
    low_bytes: Bytes
    low_pace: int


class Matrix(Record):
    """Kernels read and write whole vectors, so each row is followed by padding that may hold anything."""

    start: Floats = NULL
    stride: int = 0  # floats from one row to the next


class States(Record):
    """One op's part of each slot."""

    start: Floats
    stride: int


class NormVectors(Record):
    scale: Floats = NULL  # null for no norm at all
    shift: Floats = NULL  # null for RMS norm
    epsilon: float = 0.0


@inlined
def row_of(matrix: Matrix, row: int) -> Floats:
    return matrix.start + row * matrix.stride


@inlined
def state_in(states: States, slot: int) -> Floats:
    return states.start + slot * states.stride


@inlined
def block_table_of(step: Step, row: int) -> Ints:
    return step.block_tables + step.table_starts[row]


@inlined
def slot_of(block_table: Ints, position: int) -> int:
    """Where the cache keeps a position, counted in tokens. A block holds LANES of them."""
    return block_table[position // LANES] * LANES + position % LANES
