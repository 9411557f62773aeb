"""One step's input and result, as plain arrays, and what the engine needs of a back end."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

import numpy as np

from .arithmetic import ceil_div

Task = Literal["generate", "embed", "rerank"]
MAX_TOP_LOGPROBS = 20
MAX_BIASES = 4096
NO_STATE = -1

# How one row is sampled. Every field has four bytes, so that a GPU kernel can read a row as words.
SAMPLING = np.dtype(
    [
        ("seed_low", "i4"),
        ("seed_high", "i4"),
        ("top_k", "i4"),  # 0 keeps every token
        ("num_prompt", "i4"),  # the frequency and presence penalties skip this many tokens
        ("num_top", "i4"),  # how many of the likeliest tokens to report; -1 for no logprobs at all
        ("temperature", "f4"),  # 0 is greedy
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("repetition_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("presence_penalty", "f4"),
    ]
)


class Bias(NamedTuple):
    tokens: np.ndarray  # int32, distinct
    values: np.ndarray  # float32


class StateSlots(NamedTuple):
    """Where a step's recurrent layers find and leave their states. A slot holds one state of all those layers."""

    sources: np.ndarray  # [sequence]: its state before its first row; not read at position 0
    targets: np.ndarray  # [row]: where to write the state after it, which may be the source; or NO_STATE


@dataclass(slots=True)
class Batch:
    """A row is one token to compute; a sample is a row whose next token is wanted. Integers are int32.

    The cache keeps each position's token beside its keys and values, so a back end finds the
    history for the penalties there, and holds no state about a request.
    """

    tokens: np.ndarray  # [row]; -1 - n stands for the token that sample n of the previous step drew
    positions: np.ndarray  # [row]
    table_starts: np.ndarray  # [row]: where its sequence's block table starts in `block_tables`
    block_tables: np.ndarray  # every sequence's cache blocks, end to end
    sequence_starts: np.ndarray  # [sequence + 1]: each sequence's first row, then the number of rows
    copies: list[tuple[int, int]]  # blocks to copy first, (from, to), in this order
    sample_rows: np.ndarray  # [sample]
    sampling: np.ndarray  # [sample], of SAMPLING
    targets: np.ndarray  # [sample]: a token to score in place of drawing one, or -1
    biases: dict[int, Bias]  # by sample
    masks: dict[int, np.ndarray]  # by sample; a set bit allows a token, 32 to an int32
    encodes: bool = False  # whether the rows are whole inputs for an encoder
    input_lengths: np.ndarray | None = None  # [row]: its sequence's, if the model has an encoder
    is_rough: bool = False  # whether the step only guesses, and may read just the high bytes of the weights
    # Sliding layers have blocks of their own. An entry behind every row's window may hold anything.
    window_tables: np.ndarray | None = None  # laid out as `block_tables`, which None stands for
    window_copies: list[tuple[int, int]] = field(default_factory=list)
    states: StateSlots | None = None  # if the model has recurrent layers
    state_copies: list[tuple[int, int]] = field(default_factory=list)

    def tables(self, slides: bool) -> np.ndarray:
        return self.window_tables if slides and self.window_tables is not None else self.block_tables

    def of_samples(self) -> "Batch":
        """The sampled rows alone, for attention that needs no others. Each run of them is a sequence."""
        positions = self.positions[self.sample_rows]
        table_starts = self.table_starts[self.sample_rows]
        is_border = np.ones(len(positions) + 1, bool)
        is_border[1:-1] = (positions[1:] != positions[:-1] + 1) | (table_starts[1:] != table_starts[:-1])
        return replace(
            self,
            tokens=self.tokens[self.sample_rows],
            positions=positions,
            table_starts=table_starts,
            sequence_starts=np.flatnonzero(is_border).astype(np.int32),
            sample_rows=np.arange(len(positions), dtype=np.int32),
        )


def lone_batch(tokens: list[int], start: int, end: int, first_sampled: int, block_size: int) -> Batch:
    """Rows `start` to `end` of one sequence that lies in the first blocks, for running a back end with no engine."""
    sampled = np.arange(max(start, first_sampled), end, dtype=np.int32)
    return Batch(
        tokens=np.array(tokens[start:end], np.int32),
        positions=np.arange(start, end, dtype=np.int32),
        table_starts=np.zeros(end - start, np.int32),
        block_tables=np.arange(ceil_div(end, block_size), dtype=np.int32),
        sequence_starts=np.array([0, end - start], np.int32),
        copies=[],
        sample_rows=sampled - start,
        sampling=np.zeros(len(sampled), SAMPLING),
        targets=np.array(tokens, np.int32).take(sampled + 1, mode="wrap"),
        biases={},
        masks={},
        states=StateSlots(np.zeros(1, np.int32), np.array([NO_STATE] * (end - start - 1) + [0], np.int32)),
    )


class Result(NamedTuple):
    """By sample. The arrays may be overwritten by the next step but one, or the next if steps do not overlap."""

    tokens: np.ndarray
    logprobs: np.ndarray  # the model's own; NaN if its logits were not finite, else 0 if not asked for
    top_tokens: np.ndarray  # [sample, MAX_TOP_LOGPROBS], likeliest first
    top_logprobs: np.ndarray
    vectors: np.ndarray | None = None  # [sample, width], from a model with no decoder

    def first(self, count: int) -> "Result":
        return Result(self.tokens[:count], self.logprobs[:count], self.top_tokens[:count], self.top_logprobs[:count])

    @staticmethod
    def of_vectors(vectors: np.ndarray) -> "Result":
        nothing = np.zeros(len(vectors), np.int32)
        nan_if_not_finite = (vectors * 0).sum(1)
        return Result(nothing, nan_if_not_finite, nothing, nothing, vectors)


@dataclass(frozen=True)
class Capacity:
    max_context: int
    block_size: int
    num_blocks: int
    max_rows: int  # in a step
    max_samples: int  # in a step; also the most sequences that run at once
    has_encoder: bool = False
    has_rough_steps: bool = False  # whether a rough step is cheaper than a real one
    window: int = 0  # the most positions that a row sees in the window blocks; 0 if no layer has those
    num_window_blocks: int = 0
    num_states: int = 0  # slots, for running sequences, drafts and snapshots; 0 if no layer is recurrent
    snapshot_interval: int = 0  # tokens
    block_bytes: int = 0
    window_block_bytes: int = 0
    state_bytes: int = 0


class Backend(Protocol):
    capacity: Capacity
    overlaps: bool  # whether `launch` returns before the step is done

    def launch(self, batch: Batch) -> Callable[[], Result]:
        """Start a step. Calling what it returns waits for the result."""
