"""A back end with no model, which checks that every row finds its own prefix in each kind of cache."""

import zlib
from dataclasses import replace
from itertools import pairwise

import numpy as np

from redpoll.model.batch import NO_STATE, Capacity, Result
from redpoll.server.engine.engine import Engine

VOCAB = 3  # so that sequences often share prefixes by chance


def digest(tokens):
    return zlib.crc32(bytes(tokens))


def continuation(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens:
        tokens.append(digest(tokens) % VOCAB)
        if tokens[-1] in request.end_tokens:
            break
    return tokens[len(request.prompt) :]


class Rough(bytes):
    """A prefix that a rough step cached, which no real step may read."""


class AuditingBackend:
    """A token is drawn by the digest of all before it. With `skew`, or in a rough step, one in five is wrong."""

    def __init__(self, capacity, overlaps=False, skew=False):
        self.capacity = capacity
        self.overlaps = overlaps
        self.skew = skew
        self.cache = [[None] * capacity.block_size for _ in range(capacity.num_blocks)]  # each slot's whole prefix
        self.window_cache = [[None] * capacity.block_size for _ in range(capacity.num_window_blocks)]
        self.states = [None] * capacity.num_states
        self.num_rows = 0
        self.drawn = []

    def launch(self, batch):
        assert 0 < len(batch.tokens) <= self.capacity.max_rows
        assert len(batch.sample_rows) <= self.capacity.max_samples
        self.num_rows += len(batch.tokens)
        for source, target in batch.copies:
            self.cache[target] = list(self.cache[source])
        size = self.capacity.block_size
        prefixes = []  # by row

        def block(row, position):
            return self.cache[batch.block_tables[batch.table_starts[row] + position // size]]

        for row, (token, position) in enumerate(zip(batch.tokens.tolist(), batch.positions, strict=True)):
            before = block(row, position - 1)[(position - 1) % size] if position else b""
            prefixes.append(before + bytes([token if token >= 0 else self.drawn[-1 - token]]))
            block(row, position)[position % size] = Rough(prefixes[-1]) if batch.is_rough else prefixes[-1]
        for row in batch.sequence_starts[1:] - 1:
            for at in range(batch.positions[row] + 1):
                assert block(row, at)[at % size] == prefixes[row][: at + 1]
                assert batch.is_rough or not isinstance(block(row, at)[at % size], Rough)
        if self.capacity.window:
            self.audit_windows(batch, prefixes)
        if self.capacity.num_states:
            self.audit_states(batch, prefixes)
        digests = np.array([digest(prefixes[row]) for row in batch.sample_rows], np.int64)
        tokens = digests % VOCAB
        if self.skew or batch.is_rough:
            tokens = np.where(digests % 5 == 0, (tokens + 1) % VOCAB, tokens)
        self.drawn = np.where(batch.targets < 0, tokens, batch.targets).tolist()
        no_top = np.zeros((len(digests), 0))
        result = Result(np.array(self.drawn), logprobs=digests.astype(float), top_tokens=no_top, top_logprobs=no_top)
        return lambda: result

    def audit_windows(self, batch, prefixes):
        for source, target in batch.window_copies:
            self.window_cache[target] = list(self.window_cache[source])
        size = self.capacity.block_size

        def block(row, position):
            return self.window_cache[batch.window_tables[batch.table_starts[row] + position // size]]

        for row, position in enumerate(batch.positions):
            block(row, position)[position % size] = Rough(prefixes[row]) if batch.is_rough else prefixes[row]
        for start, end in pairwise(batch.sequence_starts):
            for at in range(max(batch.positions[start] + 1 - self.capacity.window, 0), batch.positions[end - 1] + 1):
                assert block(start, at)[at % size] == prefixes[end - 1][: at + 1]
                assert batch.is_rough or not isinstance(block(start, at)[at % size], Rough)

    def audit_states(self, batch, prefixes):
        for source, target in batch.state_copies:
            self.states[target] = self.states[source]
        sources, targets = batch.states
        written = targets[targets != NO_STATE].tolist()
        assert len(set(written)) == len(written)
        for source, (start, end) in zip(sources, pairwise(batch.sequence_starts), strict=True):
            assert source not in {*targets[:start], *targets[end:]}  # sequences run side by side
            if batch.positions[start]:
                assert self.states[source] == prefixes[start][:-1]
                assert batch.is_rough or not isinstance(self.states[source], Rough)
        for target, prefix in zip(targets, prefixes, strict=True):
            if target != NO_STATE:
                self.states[target] = Rough(prefix) if batch.is_rough else prefix


def engine_with(overlaps=False, speculate=False, draft=False, **sizes):
    sizes = {"max_context": 200, "block_size": 16, "num_blocks": 100, "max_rows": 64, "max_samples": 16} | sizes
    small = Capacity(max_context=30, block_size=4, num_blocks=12, max_rows=16, max_samples=16)
    if sizes.get("window"):
        small = replace(small, window=5, num_window_blocks=12)
    if sizes.get("num_states"):
        small = replace(small, num_states=8, snapshot_interval=8)
    draft = AuditingBackend(small, skew=True) if draft else None
    engine = Engine(AuditingBackend(Capacity(**sizes), overlaps), VOCAB, speculate, draft)
    engine.cost.smooth_rows = 1000
    engine.cost.observe = lambda rows, seconds: None
    return engine
