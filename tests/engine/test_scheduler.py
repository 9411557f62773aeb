"""The engine on a back end with no model, which checks that every row finds its own prefix in the cache."""

import random
import time

import pytest

from redpoll.model.arithmetic import ceil_div
from redpoll.server.engine.cache import windows
from redpoll.server.engine.cache.tree import Block
from redpoll.server.engine.protocol import Request, Sampling
from support.auditing import VOCAB, continuation, digest, engine_with
from support.engines import always_drafting, assert_nothing_is_held, run, tokens_of

SEEDS = {"full": 150, "sliding": 90, "recurrent": 90, "sliding and recurrent": 30}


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
@pytest.mark.parametrize(("layers", "seed"), [(layers, seed) for layers in SEEDS for seed in range(SEEDS[layers])])
def test_random_traffic_is_answered_rightly_and_leaks_nothing(monkeypatch, seed, layers, overlaps):
    generator = random.Random(seed)
    size = generator.choice([1, 4, 16])
    rows = generator.choice([1, 5, 64])
    blocks = ceil_div(40, size) * generator.choice([1, 2, 8])
    samples = min(rows, generator.choice([2, 16]))
    kinds = {}
    if "sliding" in layers:
        monkeypatch.setattr(windows, "KEPT_AT_START", generator.choice([0, 8]))
        monkeypatch.setattr(windows, "KEPT_AT_END", generator.choice([0, 8]))
        window = generator.choice([1, 3, 20])
        least = ceil_div(window, size) + ceil_div(2 * rows, size) + 3
        kinds |= {"window": window, "num_window_blocks": min(blocks, least * generator.choice([1, 4]))}
    if "recurrent" in layers:
        kinds |= {"num_states": generator.choice([1, 3, 8, 100]), "snapshot_interval": generator.choice([3, 16])}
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
        **kinds,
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
    assert_nothing_is_held(engine)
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
