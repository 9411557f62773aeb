"""Attention over thousands of keys, however a step's work is shared out."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from redpoll.model.backends import create_backend
from redpoll.model.backends.cuda.probe import Probe, Span
from redpoll.model.backends.cuda.tasks import SPLIT_KEYS, TASK, TaskPlanner
from redpoll.model.options import BackendOptions
from redpoll.model.program.builder import ProgramBuilder
from redpoll.model.program.ops import AttentionSpec
from redpoll.model.program.weight import Weight

LENGTH = 2600
VOCAB = 50
BLOCK_SIZE = 16


class LongSequence:
    """A back end whose Program is one attention, with the whole sequence already in its cache, in shuffled blocks."""

    def __init__(self, spec, over_input=False):
        table = torch.randn(VOCAB, spec.query_width + 2 * spec.kv_width, generator=torch.manual_seed(0))
        table = table.half().float()
        builder = ProgramBuilder()
        parts = builder.embed(Weight(*table.shape, table.dtype, lambda: table))
        attention = builder.encoder_attention if over_input else builder.attention
        attended = attention(*parts.split(spec.query_width, spec.kv_width, spec.kv_width), spec)
        program = builder.finish(attended.select(), max_positions=LENGTH, task="embed")
        options = BackendOptions("cuda", max_context=LENGTH, cache_tokens=LENGTH, gpu_memory_fraction=0.2)
        self.backend = create_backend(program, options)
        self.spec = spec
        self.input_length = LENGTH if over_input else 0
        self.probe = Probe(LENGTH, VOCAB, BLOCK_SIZE)
        np.random.default_rng(0).shuffle(self.probe.blocks)

        rows = table[self.probe.tokens].unflatten(1, (-1, spec.head_size))
        self.queries, self.keys, self.values = rows.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], 1)
        blocks = self.backend.cache.layer(self.backend.memory.cache_layout.layers[0])
        cache = blocks.fill_(torch.nan).view(-1, 2, spec.num_kv_heads, BLOCK_SIZE, spec.head_size)
        positions = np.arange(LENGTH)
        stored = torch.stack([self.keys, self.values], dim=1).to(cache)
        cache[self.probe.blocks[positions // BLOCK_SIZE], :, :, positions % BLOCK_SIZE] = stored

    def run(self, spans, bucket, **planning):
        """The output for each row."""
        lowering = self.backend.lowering.attention
        usual = lowering.planner
        lowering.planner = replace(usual, **planning)
        batch = self.probe.step(spans, np.arange(sum(end - start for start, end in spans)), self.input_length)
        batch.encodes = True
        vectors = torch.tensor(self.backend.launch(batch, bucket)().vectors)
        lowering.planner = usual
        return vectors

    def expected(self, spans):
        positions = torch.cat([torch.arange(*span) for span in spans])
        keys, values = (each.repeat_interleave(self.spec.group_size, dim=1) for each in (self.keys, self.values))
        scores = torch.einsum("qhd,khd->hqk", self.queries[positions], keys) * self.spec.scale
        distances = positions[:, None] - torch.arange(LENGTH)
        if not self.input_length:
            scores.masked_fill_((distances < 0) | (distances >= (self.spec.window or LENGTH)), -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(2), values).flatten(1)


@pytest.mark.usefixtures("ordered_products")
@pytest.mark.parametrize(
    ("spec", "over_input"),
    [
        (AttentionSpec(3, 1, 24, 0.4), False),
        pytest.param(AttentionSpec(16, 2, 16, 0.5, window=700), False, marks=pytest.mark.slow),
        pytest.param(AttentionSpec(2, 1, 16, 0.5, window=5), False, marks=pytest.mark.slow),
        pytest.param(AttentionSpec(1, 1, 16, 0.5), True, marks=pytest.mark.slow),
    ],
    ids=["plain", "window", "short window", "over an input"],
)
def test_thousands_of_keys_are_right_and_the_same_in_any_tile_and_split(spec, over_input):
    sequence = LongSequence(spec, over_input)
    spans = [Span(LENGTH - 7, LENGTH)]
    if not over_input:
        spans += [Span(2045, 2051), Span(511, 512), Span(512, 513)]  # at the borders of splits
    narrow_and_split = sequence.run(spans, 16)
    torch.testing.assert_close(narrow_and_split, sequence.expected(spans), atol=2e-3, rtol=0)
    assert torch.equal(sequence.run(spans, 16, num_partials=0), narrow_and_split)
    assert torch.equal(sequence.run(spans, 16, num_partials=45), narrow_and_split)  # only the longest is split

    spans[0] = Span(LENGTH - 50, LENGTH)
    wide_and_split = sequence.run(spans, 64, enough_tiles=100)
    torch.testing.assert_close(wide_and_split, sequence.expected(spans), atol=2e-3, rtol=0)
    assert torch.equal(wide_and_split[43:], narrow_and_split)
    assert torch.equal(sequence.run(spans, 64, enough_tiles=0), wide_and_split)


@pytest.mark.parametrize("seed", range(30))
def test_tasks_cover_each_tile_and_split_once_and_share_no_partial(seed):
    generator = np.random.default_rng(seed)
    planner = TaskPlanner(3, 20, narrow_until=16, num_partials=generator.integers(200), enough_tiles=8)
    lengths = generator.choice([1, 1, 3, 4, 20, 47], size=generator.integers(1, 9))
    spans = [Span(start, start + length) for length in lengths for start in [generator.integers(6000)]]
    batch = Probe(7000, VOCAB, BLOCK_SIZE).step(spans, np.arange(1), input_length=0)
    words, num_narrow = planner.plan(batch, bucket=lengths.sum())
    tasks = words.view(TASK)[:, 0]

    partials = Counter()
    for span, first_row, num_rows in zip(spans, batch.sequence_starts, lengths, strict=False):
        own = np.flatnonzero(tasks["first_row"] == first_row)
        task = tasks[own[0]]
        is_wide = num_rows > 3 and lengths.sum() > 16
        num_tiles = -(-num_rows // (20 if is_wide else 3))
        assert own.tolist() == list(range(task["first_task"], task["first_task"] + num_tiles * task["num_parts"]))
        assert ((own >= num_narrow) == is_wide).all()
        assert (task["first_position"], task["num_rows"]) == (span.start, num_rows)
        assert task["num_parts"] in (1, -(-span.end // SPLIT_KEYS))
        if task["num_parts"] > 1:
            partials.update(range(task["first_partial"], task["first_partial"] + num_rows * task["num_parts"]))
    assert all(count == 1 and 0 <= partial < planner.num_partials for partial, count in partials.items())


def test_one_long_sequence_in_a_crowd_is_split():
    spans = [Span(100, 101)] * 255 + [Span(99_999, 100_000)]
    batch = Probe(100_000, VOCAB, BLOCK_SIZE).step(spans, np.arange(1), input_length=0)
    tasks, _ = TaskPlanner(4, 32, narrow_until=16, num_partials=4096, enough_tiles=17).plan(batch, bucket=256)
    assert len(tasks) == 255 + 196
