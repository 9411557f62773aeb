"""Lookup, the cost of a step, and the choice of drafts that rests on both."""

import random

import pytest

from redpoll.model.batch import Capacity
from redpoll.server.engine.cost import StepCost
from redpoll.server.engine.protocol import Request
from redpoll.server.engine.sequence import Sequence
from redpoll.server.engine.speculation.lookup import MAX_MATCH_LENGTH, find_match
from redpoll.server.engine.speculation.speculator import Speculator


def test_a_match_is_the_longest_and_latest():
    generator = random.Random(0)
    for _ in range(2000):
        text, source = ("".join(generator.choices("ab", k=generator.randrange(30))) for _ in range(2))
        lengths = range(1, min(MAX_MATCH_LENGTH, len(text)) + 1)
        found = [(n, end) for n in lengths for end in range(len(source)) if source[:end].endswith(text[-n:])]
        assert find_match(text, source) == max(found, default=(0, 0))[::-1]


def cost_of(floor, per_row):
    cost = StepCost()
    cost.floor = floor
    cost.per_row = per_row
    return cost


@pytest.mark.parametrize(("floor", "per_row"), [(6e-3, 8e-4), (1e-3, 1e-5)])
def test_the_cost_of_a_step_is_learnt_through_noise(floor, per_row):
    generator = random.Random(0)
    cost = StepCost()
    truth = cost_of(floor, per_row)
    for _ in range(500):
        rows = generator.choice([1, 2, 5, 40, 256])
        cost.observe(rows, truth.seconds(rows) * generator.uniform(0.8, 1.2))
    assert (cost.floor, cost.per_row) == pytest.approx((floor, per_row), rel=0.15)


def looping(index):
    sequence = Sequence(Request(index, [1, 2, 3] * 10, 1000), 1000)
    sequence.num_computed_tokens = len(sequence.tokens) - 1
    return sequence


def speculator():
    capacity = Capacity(max_context=2000, block_size=16, num_blocks=100, max_rows=256, max_samples=128)
    return Speculator(capacity, overlaps=False, cost=cost_of(floor=6e-3, per_row=8e-4))


def test_drafts_back_off_in_a_full_batch():
    alone = looping(0)
    assert speculator().propose([alone])[alone][:4] == [1, 2, 3, 1]
    assert speculator().propose([looping(index) for index in range(16)]) == {}


def test_guesses_that_keep_failing_are_dropped():
    chooser = speculator()
    for index in range(300):
        sequence = looping(index)
        chooser.propose([sequence])
        sequence.tokens.append(500 + index)
        chooser.propose([sequence])
    assert chooser.propose([looping(0)]) == {}
