"""A request's state inside the engine."""

import hashlib
import time
from array import array
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...model.batch import SAMPLING, Bias
from .bans import BanConstraint
from .constraint import Constraint, mask_without
from .protocol import Finish, Request

if TYPE_CHECKING:
    from .cache.pool import SavedSearch

GREEDY_BELOW = 1e-5  # a colder temperature would overflow float32


class PendingSnapshot(NamedTuple):
    """A state that has been saved, and will be published along with the tokens before it."""

    position: int
    slot: int
    worth: float


class Sequence:
    """A prompt and its reply so far. A position is an index into `tokens`.

    While the step that draws a token is in flight, `tokens` ends with a negative placeholder for it.
    """

    def __init__(self, request: Request, vocab_size: int, constraint: Constraint | None = None) -> None:
        self.request = request
        self.group = request.id if request.group is None else request.group
        self.tokens = list(request.prompt)
        self.num_prompt_tokens = len(request.prompt)

        # When it ends
        self.min_length = self.num_prompt_tokens + request.min_tokens
        self.max_length = self.num_prompt_tokens + max(request.max_tokens, 1)  # asked for none, it drops the one drawn
        self.finish_at_max_length: Finish = "length"
        self.finished = False

        # Its place in the cache
        self.block_table = array("i")  # empty while it waits
        self.num_computed_tokens = 0  # that are in the cache, or will be after the steps in flight
        self.num_published_tokens = 0  # that other sequences can find there
        self.saved_search: SavedSearch | None = None
        self.fork_position = 0  # where it parts from all that the cache had when it was admitted
        self.awaited: Sequence | None = None  # while it waits: the one that is restoring its prefix

        # For sliding layers
        self.window_table = array("i")  # as `block_table`, but it reaches only as far as the next step
        self.first_window_block = 0  # it has let go of the entries before this one

        # For recurrent layers
        self.states: dict[int, int] = {}  # slots, by how many tokens the state has seen
        self.pending_snapshots: list[PendingSnapshot] = []
        self.last_snapshot_position = 0
        self.first_guess_position: int | None = None  # in a drafter's sequence: rows from here on may be taken back

        # What its PromptReport will say
        self.added_at = time.monotonic()
        self.queued_seconds = 0.0
        self.num_cached_tokens: int | None = None  # None until it is first admitted
        self.prompt_scores: list[bytes] = []

        # How it is sampled. A sample draws the token at a position, or scores it if it is already known.
        self.next_sample_position = 1 if request.score_prompt else self.num_prompt_tokens
        self.packed_sampling = pack_sampling(request, vocab_size)
        self.wants_scores = request.sampling.top_logprobs is not None
        self.bias = pack_bias(request.sampling.logit_bias)
        self.mask_before_min_length = mask_without(request.end_tokens, vocab_size) if request.min_tokens else None
        if request.bans and not request.grammar:
            constraint = BanConstraint(request.bans, request, vocab_size)
        self.constraint = constraint if request.max_tokens else None
        self.edits_logits = bool(self.bias or request.min_tokens or self.constraint)
        self.advance_constraint(None)

    def note_admission(self, num_cached_tokens: int) -> None:
        """Only the first counts: after a preemption it would find its own tokens in the cache."""
        if self.num_cached_tokens is None:
            self.num_cached_tokens = num_cached_tokens
            self.queued_seconds = time.monotonic() - self.added_at

    def advance_constraint(self, token: int | None) -> None:
        """Append what the constraint forces after a token. If that completes a grammar, the sequence ends there."""
        if not self.constraint:
            return
        self.tokens += self.constraint.advance(token)
        if self.constraint.is_complete and len(self.tokens) <= self.max_length:
            self.max_length = len(self.tokens)
            self.finish_at_max_length = "stop"
        del self.tokens[self.max_length :]

    def checkable_part(self, draft: list[int]) -> list[int]:
        """The start of a draft that a step can check: under a constraint, as far as its masks are known."""
        if self.constraint:
            return draft[: self.constraint.look_ahead(draft)]
        return draft

    def mask_at(self, position: int) -> np.ndarray | None:
        """The tokens that may be drawn at a position, or None if any may."""
        constraint = self.constraint
        if not constraint:
            return self.mask_before_min_length if position < self.min_length else None
        if constraint.is_complete:
            return None
        # The difference is negative if `max_length` cut off tokens that the constraint had forced.
        num_guesses_before = max(position - self.num_prompt_tokens - constraint.num_taken, 0)
        return constraint.masks[num_guesses_before]


def pack_sampling(request: Request, vocab_size: int) -> bytes:
    """One record of SAMPLING."""
    sampling = request.sampling
    digest = hashlib.sha256(f"{sampling.seed} {request.choice}".encode()).digest()
    fields = (
        vars(sampling)
        | {
            "seed_low": int.from_bytes(digest[:4]) >> 1,  # 31 bits, to fit an int32
            "seed_high": int.from_bytes(digest[4:8]) >> 1,
            "top_k": sampling.top_k if sampling.top_k < vocab_size else 0,
            "temperature": 0 if sampling.temperature < GREEDY_BELOW else sampling.temperature,
            "num_prompt": len(request.prompt),
            "num_top": -1 if sampling.top_logprobs is None else sampling.top_logprobs,
        }
    )
    record = tuple(fields[name] for name in SAMPLING.names or ())
    return np.array(record, SAMPLING).tobytes()


def pack_bias(logit_bias: dict[int, float]) -> Bias | None:
    if not logit_bias:
        return None
    return Bias(
        tokens=np.array(list(logit_bias.keys()), np.int32),
        values=np.array(list(logit_bias.values()), np.float32),
    )
