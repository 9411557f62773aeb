"""The engine on a back end with no model, which checks that every row finds its own prefix in the cache."""

import random
import time
import zlib

import numpy as np
import pytest

from redpoll.model.arithmetic import ceil_div
from redpoll.model.batch import Capacity, Result
from redpoll.server.engine.cache import Block
from redpoll.server.engine.engine import Engine
from redpoll.server.engine.protocol import Request, Sampling
from support.engines import always_drafting, run, tokens_of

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


class Rough(list):
    """A prefix that a rough step cached, which no real step may read."""


class AuditingBackend:
    """A token is drawn by the digest of all before it. With `skew`, or in a rough step, one in five is wrong."""

    def __init__(self, capacity, overlaps=False, skew=False):
        self.capacity = capacity
        self.overlaps = overlaps
        self.skew = skew
        self.cache = [[None] * capacity.block_size for _ in range(capacity.num_blocks)]  # each slot's whole prefix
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
            before = block(row, position - 1)[(position - 1) % size] if position else []
            prefixes.append([*before, token if token >= 0 else self.drawn[-1 - token]])
            block(row, position)[position % size] = Rough(prefixes[-1]) if batch.is_rough else prefixes[-1]
        for row in batch.sequence_starts[1:] - 1:
            for at in range(batch.positions[row] + 1):
                assert block(row, at)[at % size] == prefixes[row][: at + 1]
                assert batch.is_rough or not isinstance(block(row, at)[at % size], Rough)
        digests = np.array([digest(prefixes[row]) for row in batch.sample_rows], np.int64)
        tokens = digests % VOCAB
        if self.skew or batch.is_rough:
            tokens = np.where(digests % 5 == 0, (tokens + 1) % VOCAB, tokens)
        self.drawn = np.where(batch.targets < 0, tokens, batch.targets).tolist()
        no_top = np.zeros((len(digests), 0))
        result = Result(np.array(self.drawn), logprobs=digests.astype(float), top_tokens=no_top, top_logprobs=no_top)
        return lambda: result


def engine_with(overlaps=False, speculate=False, draft=False, **sizes):
    sizes = {"max_context": 200, "block_size": 16, "num_blocks": 100, "max_rows": 64, "max_samples": 16} | sizes
    small = Capacity(max_context=30, block_size=4, num_blocks=12, max_rows=16, max_samples=16)
    draft = AuditingBackend(small, skew=True) if draft else None
    engine = Engine(AuditingBackend(Capacity(**sizes), overlaps), VOCAB, speculate, draft)
    engine.cost.smooth_rows = 1000
    engine.cost.observe = lambda rows, seconds: None
    return engine


def random_request(generator, index, earlier):
    start = generator.choice(earlier)[: generator.randrange(30)]
    prompt = start + generator.choices(range(VOCAB), k=generator.randrange(0 if start else 1, 10))
    ends = frozenset(generator.choice([[], [], [0]]))
    scored = generator.random() < 0.2
    limit = generator.randrange(41 - len(prompt))
    return Request(
        index, prompt, limit, Sampling(top_logprobs=0), group=index // 5 * 5, end_tokens=ends, score_prompt=scored
    )


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("seed", range(150))
def test_random_traffic_is_answered_rightly_and_leaks_nothing(seed, overlaps):
    generator = random.Random(seed)
    size = generator.choice([1, 4, 16])
    rows = generator.choice([1, 5, 64])
    blocks = ceil_div(40, size) * generator.choice([1, 2, 8])
    samples = min(rows, generator.choice([2, 16]))
    engine = engine_with(
        overlaps,
        speculate=True,
        draft=seed % 3 == 1,
        has_rough_steps=seed % 3 == 2,
        max_context=40,
        block_size=size,
        num_blocks=blocks,
        max_rows=rows,
        max_samples=samples,
    )
    cost = always_drafting(engine).cost
    pool = engine.scheduler.pool
    requests = []
    updates = {}
    aborted = set()
    texts = [[]]
    for _ in range(20_000):
        while len(requests) < 40 and generator.random() < 0.4:
            request = random_request(generator, len(requests), texts)
            requests.append(request)
            texts.append(request.prompt + continuation(request))
            engine.add(request)
        if requests and generator.random() < 0.03:
            victim = generator.choice(requests).id
            aborted.add(victim)
            engine.abort(victim)
        if generator.random() < 0.2:
            cost.per_row = generator.choice([0.02, 10])
        for update in engine.step():
            updates.setdefault(update.id, []).append(update)
        held = [block for sequence in engine.scheduler.running for block in sequence.block_table]
        assert [block.ref_count for block in pool.blocks] == [held.count(block.id) for block in pool.blocks]
        if len(requests) == 40 and not engine.busy:
            break
    assert not engine.busy
    assert pool.num_held == 0
    assert not (engine.speculator.drafter and engine.speculator.drafter.pool.num_held)
    for request in requests:
        found = updates.get(request.id, [])
        expected = continuation(request) or [None]
        assert tokens_of(found) == (expected[: len(found)] if request.id in aborted else expected)
        if found and request.score_prompt:
            prefixes = [request.prompt[:end] for end in range(1, len(request.prompt))]
            assert [score.logprob for score in found[0].prompt.scores] == list(map(digest, prefixes))


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_a_large_request_is_not_starved_by_endless_small_ones(seed, overlaps):
    generator = random.Random(seed)
    engine = engine_with(overlaps, num_blocks=13)
    for step in range(600):
        engine.add(Request(step + 1, generator.choices(range(VOCAB), k=generator.randrange(1, 20)), 10))
        if step == 20:
            engine.add(Request(0, generator.choices(range(VOCAB), k=150), 50))
        if any(update.id == 0 and update.finish for update in engine.step()):
            return
    pytest.fail("the large request never finished")


@pytest.mark.parametrize("overlaps", [False, True])
def test_requests_that_arrive_together_compute_their_prefix_once(overlaps):
    engine = engine_with(overlaps)
    prompt = random.Random(0).choices(range(VOCAB), k=150)
    replies = run(engine, [Request(index, prompt, 1) for index in range(8)])
    assert engine.backend.num_rows == 150 + 7
    assert [updates[0].prompt.num_cached for updates in replies] == [0] + [149] * 7


def test_a_later_turn_reuses_the_reply_to_the_last_token():
    engine = engine_with()
    first = Request(0, [1] * 21, 30)
    run(engine, [first])
    [[update]] = run(engine, [Request(1, first.prompt + continuation(first) + [2, 2], 1)])
    assert update.prompt.num_cached == 50


def test_a_long_prompt_does_not_stop_a_running_stream():
    engine = engine_with()
    engine.add(Request(0, [1], 20))
    engine.step()
    engine.add(Request(1, [2] * 190, 1))
    assert [[update.id for update in engine.step()] for _ in range(4)] == [[0], [0], [0], [0, 1]]


def test_a_new_request_does_not_wait_for_a_draft_to_grow():
    engine = always_drafting(engine_with(speculate=True, has_rough_steps=True))
    engine.add(Request(0, [1], 100))
    assert engine.step()
    assert not engine.step()
    engine.add(Request(1, [2], 1))
    assert {update.id for update in engine.step()} == {0, 1}


def steps_until_it_ends(engine, request):
    engine.add(request)
    return next(step for step in range(10_000) if any(u.id == request.id and u.finish for u in engine.step()))


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("num_blocks", [13, 1000], ids=["short of blocks", "short of places"])
def test_one_clients_many_choices_do_not_starve_another(overlaps, num_blocks):
    engine = engine_with(overlaps, num_blocks=num_blocks)
    for index in range(128):
        engine.add(Request(index, [index % 3, index // 3 % 3, index // 9 % 3], 190, group=0))
    for _ in range(10):
        engine.step()
    assert steps_until_it_ends(engine, Request(200, [2] * 20, 20)) < 30


def test_a_long_prompt_does_not_starve_a_short_one():
    engine = engine_with(max_context=1600, max_rows=32, num_blocks=200)
    engine.add(Request(0, [1] * 1500, 1))
    engine.step()
    assert steps_until_it_ends(engine, Request(1, [2] * 40, 1)) < 4


def test_requests_that_wait_for_a_prefix_do_not_search_it_again_at_every_step(monkeypatch):
    searches = []
    closest_child = Block.closest_child
    monkeypatch.setattr(Block, "closest_child", lambda *given: searches.append(1) or closest_child(*given))
    engine = engine_with(max_context=1300, block_size=4, num_blocks=400, max_rows=8, max_samples=8)
    prompt = random.Random(0).choices(range(VOCAB), k=1200)
    run(engine, [Request(index, prompt, 1) for index in range(8)])
    assert len(searches) < 2 * 8 * len(prompt) / 4


class SlowConstraint:
    """It allows every token, and each mask takes a second by the engine's clock."""

    masks = [None] * 100
    num_taken = 0
    is_complete = False

    def __init__(self, clock):
        self.clock = clock

    def advance(self, token):
        if token is not None:
            self.clock[0] += 1
        return []


@pytest.mark.parametrize("overlaps", [False, True])
def test_slow_masks_take_turns_and_hold_up_no_other_request(monkeypatch, overlaps):
    clock = [0]
    engine = engine_with(overlaps)
    updates = []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    requests = [Request(index, [index % 3, 1], 6) for index in range(9)]
    for request in requests:
        engine.add(request, SlowConstraint(clock) if request.id else None)
    while engine.busy:
        started = clock[0]
        updates += engine.step()
        assert clock[0] - started <= 1
    assert next(update.id for update in updates if update.finish) == 0
    assert [[u.token for u in updates if u.id == each.id] for each in requests] == list(map(continuation, requests))
