"""A request's state inside the engine."""

import hashlib
import time
from array import array
from typing import TYPE_CHECKING

import numpy as np

from ...model.batch import SAMPLING, Bias
from .bans import BanConstraint
from .constraint import Constraint, mask_without
from .protocol import Finish, Request

if TYPE_CHECKING:
    from .blocks import Bookmark

GREEDY_BELOW = 1e-5  # a colder temperature would overflow float32


class Sequence:
    def __init__(self, request: Request, vocab_size: int, constraint: Constraint | None = None) -> None:
        if request.bans and not request.grammar:
            constraint = BanConstraint(request.bans, request, vocab_size)
        self.request, self.constraint = request, constraint if request.max_tokens else None
        self.group = request.id if request.group is None else request.group
        self.tokens = list(request.prompt)  # the last is negative while the step that draws it is in flight
        self.num_prompt = len(request.prompt)
        self.max_length = self.num_prompt + max(request.max_tokens, 1)  # asked for none, it draws one and drops it
        self.last_finish: Finish = "length"  # on reaching max_length
        self.finished = False

        self.blocks = array("i")
        self.num_computed = 0  # tokens that are in the cache, or will be after the steps in flight
        self.num_published = 0  # tokens that other sequences can find there
        self.num_cached: int | None = None  # tokens that it found there when first admitted
        self.bookmark: Bookmark | None = None  # how far its prefix was last found there
        self.added_at, self.queued_seconds = time.monotonic(), 0.0
        self.next_scored = 1 if request.score_prompt else self.num_prompt  # the first position that needs logits
        self.prompt_scores: list[bytes] = []

        self.settings = pack_settings(request, vocab_size)
        self.wants_scores = request.sampling.top_logprobs is not None
        bias = request.sampling.logit_bias
        self.bias = Bias(np.array(list(bias), np.int32), np.array(list(bias.values()), np.float32)) if bias else None
        self.min_length = self.num_prompt + request.min_tokens
        self.unending_mask = mask_without(request.end_tokens, vocab_size) if request.min_tokens else None
        self.edits_logits = bool(bias or request.min_tokens or constraint)
        self.follow_grammar(None)

    def note_admission(self, num_cached: int) -> None:
        if self.num_cached is None:
            self.num_cached, self.queued_seconds = num_cached, time.monotonic() - self.added_at

    def follow_grammar(self, token: int | None) -> None:
        """Append what the grammar forces after a token. If that completes it, the sequence ends there."""
        if self.constraint:
            self.tokens += self.constraint.advance(token)
            if self.constraint.is_complete and len(self.tokens) <= self.max_length:
                self.max_length, self.last_finish = len(self.tokens), "stop"
            del self.tokens[self.max_length :]

    def usable(self, draft: list[int]) -> list[int]:
        """The start of a draft that a step can check."""
        return draft[: self.constraint.look_ahead(draft)] if self.constraint else draft

    def mask_at(self, position: int) -> np.ndarray | None:
        if constraint := self.constraint:
            ahead = max(position - self.num_prompt - constraint.num_taken, 0)  # the token limit can cut forced ones
            return None if constraint.is_complete else constraint.masks[ahead]
        return self.unending_mask if position < self.min_length else None


def pack_settings(request: Request, vocab_size: int) -> bytes:
    sampling = request.sampling
    digest = hashlib.sha256(f"{sampling.seed} {request.choice}".encode()).digest()
    fields = vars(sampling) | {
        "seed_low": int.from_bytes(digest[:4]) >> 1,
        "seed_high": int.from_bytes(digest[4:8]) >> 1,
        "top_k": sampling.top_k if sampling.top_k < vocab_size else 0,
        "temperature": 0 if sampling.temperature < GREEDY_BELOW else sampling.temperature,
        "num_prompt": len(request.prompt),
        "num_top": -1 if sampling.top_logprobs is None else sampling.top_logprobs,
    }
    return np.array(tuple(fields[name] for name in SAMPLING.names or ()), SAMPLING).tobytes()
