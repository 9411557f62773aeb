"""What sliding and recurrent layers reuse, and how much memory they take for it."""

import random
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from redpoll.model.architectures.build import build_program
from redpoll.model.backends.capacity import LEAST_STATES
from redpoll.model.backends.cuda.backend import choose_capacity
from redpoll.model.batch import Capacity, Result
from redpoll.model.checkpoint.reader import RandomCheckpoint
from redpoll.model.options import BackendOptions
from redpoll.server.engine import scheduler
from redpoll.server.engine.cache import windows
from redpoll.server.engine.engine import Engine
from redpoll.server.engine.protocol import Request
from support.auditing import VOCAB, continuation, engine_with
from support.engines import always_drafting, run, tokens_of

SIZES = {"max_context": 2000, "num_blocks": 1000}
LAYERS = {
    "sliding": {"window": 40, "num_window_blocks": 200},
    "recurrent": {"num_states": 40, "snapshot_interval": 256},
}
GEMMA3_4B = {"model_type": "gemma3_text", "num_hidden_layers": 34, "hidden_size": 2560, "sliding_window": 1024}
QWEN35_9B = {"model_type": "qwen3_5_text", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 12288}
QWEN35_9B |= {"num_attention_heads": 16, "max_position_embeddings": 262144}


@pytest.fixture(params=[(layers, overlaps) for layers in LAYERS for overlaps in (False, True)], ids=str)
def engine(request, monkeypatch):
    monkeypatch.setattr(windows, "KEPT_AT_START", 0)  # these prompts stand for far longer ones
    monkeypatch.setattr(windows, "KEPT_AT_END", 64)
    layers, overlaps = request.param
    return engine_with(overlaps, **SIZES, **LAYERS[layers])


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


def other_than(token):
    return [(token + 1) % VOCAB]


def num_cached(engine, prompt, max_tokens=1):
    request = Request(0, prompt, max_tokens)
    [updates] = run(engine, [request])
    assert tokens_of(updates) == continuation(request)
    return updates[0].prompt.num_cached


def test_the_next_turn_goes_on_from_the_end_of_the_reply(engine):
    first = Request(0, text(700), 300)
    run(engine, [first])
    assert num_cached(engine, first.prompt + continuation(first) + text(20)) == 999


@pytest.mark.parametrize("num_dropped", [0, 2, 4, 19, 60])
def test_the_next_turn_keeps_its_history_when_the_thoughts_and_their_opening_are_dropped(engine, num_dropped):
    history = text(700)
    for turn in range(5):
        first = Request(0, history + text(num_dropped, turn), 300)
        run(engine, [first])
        length = len(history)
        history += other_than((first.prompt + continuation(first))[length]) + text(90, turn)
        assert length - num_cached(engine, history) <= (8 if num_dropped <= 8 else 64)


def test_choices_compute_their_prompt_once(engine):
    run(engine, [Request(index, text(700), 1, group=0) for index in range(8)])
    assert engine.backend.num_rows == 700 + 7


def test_a_shared_start_is_computed_at_most_twice(engine):
    shared = text(500)
    run(engine, [Request(index, shared + [10 + index] * 200, 1) for index in range(8)])
    in_last_block = 500 % 16  # each may find these in a block whose window block is gone
    assert engine.backend.num_rows <= 2 * 500 + 8 * (200 + in_last_block)
    assert num_cached(engine, shared + [20] * 200) == 500


def test_a_preempted_sequence_goes_on_from_where_it_was():
    for kinds in LAYERS.values():
        engine = engine_with(**SIZES, **kinds, max_samples=4)
        for index in range(4):
            engine.add(Request(index, [10 + index] * 100, 50, group=0))
        for _ in range(20):
            engine.step()
        run(engine, [Request(9, [20] * 10, 5)])
        assert engine.scheduler.num_preemptions == 1
        assert engine.backend.num_rows == 4 * 149 + 14


def test_a_sliding_layer_reuses_the_blocks_behind_its_window(monkeypatch):
    monkeypatch.setattr(windows, "KEPT_AT_START", 0)
    monkeypatch.setattr(windows, "KEPT_AT_END", 0)
    engine = engine_with(**SIZES, **LAYERS["sliding"])
    run(engine, [Request(0, text(1000), 500)])
    assert len(engine.scheduler.pool.windows.ref_counts) <= 12


def test_snapshots_stay_within_their_slots_and_the_costly_ones_last():
    engine = engine_with(**SIZES, num_states=12, snapshot_interval=256, state_bytes=1000)
    document = text(600)
    num_cached(engine, document)
    for seed in range(1, 12):
        num_cached(engine, text(12, seed))
    levels = engine.scheduler.pool.levels()
    assert levels["snapshot_bytes"] == levels["snapshot_bytes_limit"] == 12_000
    assert num_cached(engine, document) == 599


def test_long_chats_that_take_turns_on_few_slots_keep_their_history():
    engine = engine_with(**SIZES, num_states=12, snapshot_interval=64)
    histories = [[10 + chat, *text(900, chat)] for chat in range(2)]
    for turn in range(6):
        for history in histories:
            found = num_cached(engine, [*history, 20, 21], max_tokens=20)
            assert not turn or found >= len(history) - 80 - 8
            history += text(80, turn)


def test_more_choices_than_slots_compute_their_prompt_once():
    engine = engine_with(**SIZES, num_states=8, snapshot_interval=256)
    run(engine, [Request(index, text(700), 10, group=0) for index in range(24)])
    assert engine.backend.num_rows == 699 + 24 * 10


def test_a_newcomer_leaves_the_state_of_the_sequence_that_it_preempts():
    engine = engine_with(**SIZES, num_states=8, snapshot_interval=256)
    for index in range(6):
        engine.add(Request(index, [10 + index] * 300, 200, group=0))
    for _ in range(60):
        engine.step()
    run(engine, [Request(9, [20] * 10, 5)])
    assert engine.scheduler.num_preemptions == 1
    assert engine.backend.num_rows == 6 * 499 + 14


def test_those_who_wait_for_a_restored_prefix_hold_up_nobody(engine, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_ADMISSION_BLOCKS", 100)
    if engine.scheduler.pool.states:
        engine.scheduler.pool.states.interval = 2000
    document = text(1500)
    num_cached(engine, document + [9] * 200)
    for index in range(8):
        engine.add(Request(index, document + [10 + index] * 5, 1))
    engine.add(Request(8, [30] * 10, 1))
    assert 8 in [update.id for _ in range(14) for update in engine.step()]


def test_a_window_that_one_prompt_kept_outlasts_the_next_that_passes_it(engine):
    document = text(800)
    for index, length in enumerate([800, 500, 530]):
        num_cached(engine, document[:length] + [10 + index] * 300)
    assert num_cached(engine, document[:500] + [20] * 300) >= 496


def test_drafts_leave_room_for_the_snapshots():
    engine = always_drafting(engine_with(speculate=True, **SIZES, num_states=8, snapshot_interval=1024))
    prompt = text(300)
    run(engine, [Request(0, prompt, 200, prediction=continuation(Request(0, prompt, 200)))])
    assert engine.num_accepted > 100
    assert num_cached(engine, prompt) == 299


class NullBackend(NamedTuple):
    capacity: Capacity
    overlaps: bool = False

    def launch(self, batch):
        zeros = np.zeros(len(batch.sample_rows), int)
        return lambda: Result(zeros, zeros, zeros, zeros)


def test_gemma_3_at_32k_tokens_takes_under_a_third_of_what_full_layers_would():
    """In its real shape, with ample memory. The bookkeeping is the engine's own, and nothing is computed."""
    capacity = replace(capacity_of(GEMMA3_4B, free_gigabytes=72), max_rows=288)
    engine = Engine(NullBackend(capacity), vocab_size=VOCAB, speculate=False)
    run(engine, [Request(0, text(32000), 768)])
    as_full_layers = 32768 // capacity.block_size * (capacity.block_bytes + capacity.window_block_bytes)
    assert engine.scheduler.pool.levels()["cache_bytes"] < as_full_layers / 3


def capacity_of(config, free_gigabytes, **options):
    program = build_program(RandomCheckpoint(config, torch.device("cpu")))
    return choose_capacity(program, BackendOptions(**options), torch.bfloat16, int(free_gigabytes * 1e9))


def bytes_of(capacity):
    for_windows = capacity.num_window_blocks * capacity.window_block_bytes
    return capacity.num_blocks * capacity.block_bytes + for_windows + capacity.num_states * capacity.state_bytes


def test_a_long_context_fits_where_full_layers_would_not():
    capacity = capacity_of(GEMMA3_4B, free_gigabytes=13, max_context=131_072)
    assert capacity.max_context == 131_072
    assert bytes_of(capacity) < 131_072 // 16 * (capacity.block_bytes + capacity.window_block_bytes) / 3


def test_a_context_that_nobody_asked_for_leaves_room_for_short_sequences():
    capacity = capacity_of(GEMMA3_4B, free_gigabytes=13)
    as_full_layers = bytes_of(capacity) / (capacity.block_bytes + capacity.window_block_bytes)
    assert capacity.num_window_blocks > 0.49 * as_full_layers
    assert capacity.num_blocks > 2 * as_full_layers
    assert capacity_of(QWEN35_9B, free_gigabytes=24).num_states > 3 * LEAST_STATES


def test_a_small_window_keeps_as_many_chats_as_full_layers_would():
    capacity = capacity_of(GEMMA3_4B | {"sliding_window": 128}, free_gigabytes=72)
    assert capacity.num_window_blocks == capacity.num_blocks


def test_a_window_that_covers_the_context_needs_no_blocks_of_its_own():
    assert capacity_of(GEMMA3_4B, 12, max_context=1024).num_window_blocks == 0


@pytest.mark.parametrize("free_gigabytes", [21, 24, 40, 72])
@pytest.mark.parametrize("cache_tokens", [None, 16384])
def test_states_and_blocks_together_keep_within_the_memory(free_gigabytes, cache_tokens):
    capacity = capacity_of(QWEN35_9B, free_gigabytes, cache_tokens=cache_tokens)
    assert capacity.num_states >= 8
    assert capacity.max_context >= 16384
    assert bytes_of(capacity) < (free_gigabytes - 17.9) * 1e9
