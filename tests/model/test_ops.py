"""Each op alone, on every back end, against its formula in plain torch."""

import random
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from redpoll.model.backends import create_backend
from redpoll.model.batch import NO_STATE, SAMPLING, Batch, StateSlots
from redpoll.model.options import BackendOptions
from redpoll.model.program.builder import ProgramBuilder
from redpoll.model.program.ops import Activation, AttentionSpec, DeltaSpec, Norm
from redpoll.model.program.optimize import optimize
from redpoll.model.program.rope import Rope
from redpoll.model.program.weight import Weight
from support.engines import spoil_cache

WIDTH = 72
LENGTHS = [1, 37, 6]  # of the sequences in a step
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])
SAMPLED = [0, 3, 37, 40, 43]
FORMULAS = {
    Activation.NONE: lambda x: x,
    Activation.RELU: lambda x: x.clamp(min=0),
    Activation.SILU: lambda x: x * x.sigmoid(),
    Activation.GELU: lambda x: x * torch.special.ndtr(x),
    Activation.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Activation.TANH: torch.tanh,
    Activation.SIGMOID: torch.sigmoid,
    Activation.CLAMPED_SILU: lambda x: F.silu(1.702 * x.clamp(max=7)) / 1.702,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def weight_of(tensor):
    return Weight(*tensor.shape, tensor.dtype, lambda: tensor)


def random_norm(*shape, centered=False, epsilon=0.1):
    return Norm(torch.randn(shape), torch.randn(shape) if centered else None, epsilon)


def normed(x, norm):
    if norm is None:
        return x
    x = x if norm.shift is None else x - x.mean(-1, keepdim=True)
    y = x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * norm.scale
    return y if norm.shift is None else y + norm.shift


def run(program, backend, dtype, sample_rows):
    """One step, in which row n holds token n."""
    options = BackendOptions(backend, dtype, max_context=64, cache_tokens=256, step_tokens=64, gpu_memory_fraction=0.2)
    backend = create_backend(program, options)
    spoil_cache(backend)
    blocks_each = 64 // backend.capacity.block_size
    batch = Batch(
        tokens=np.arange(sum(LENGTHS), dtype=np.int32),
        positions=POSITIONS.int().numpy(),
        table_starts=np.repeat(np.arange(3, dtype=np.int32) * blocks_each, LENGTHS),
        block_tables=np.arange(3 * blocks_each, dtype=np.int32)[::-1].copy(),
        sequence_starts=np.array([0, *accumulate(LENGTHS)], np.int32),
        copies=[],
        sample_rows=np.array(sample_rows, np.int32),
        sampling=np.zeros(len(sample_rows), SAMPLING),
        targets=np.zeros(len(sample_rows), np.int32),
        biases={},
        masks={},
        encodes=True,
        states=StateSlots(np.arange(3, dtype=np.int32), np.full(sum(LENGTHS), NO_STATE, np.int32)),
    )
    if any(getattr(op, "over_input", False) for op in program.ops):
        batch.input_lengths = np.repeat(np.array(LENGTHS, np.int32), LENGTHS)
    return torch.tensor(backend.launch(batch)().vectors)


@pytest.fixture(params=["reference", "cpu", "cpu in integers", "cuda"])
def check(request):
    """Compare a function of Rows with what is expected of it for the input x, both as traced and optimized."""
    backend, *in_integers = request.param.split()
    dtype, tolerance = ("auto", 2e-3) if in_integers else ("float32", 2e-5)

    def check(x, write, expected, ops, sample_rows=SAMPLED):
        """`ops` names those that the optimized Program has, apart from its Embed and Selects."""
        builder = ProgramBuilder()
        y = write(builder.embed(weight_of(x)))
        traced = builder.finish(y if y.value.selected else y.select(), max_positions=64, task="embed")
        optimized = optimize(traced)
        names = [type(op).__name__ for op in optimized.ops[1:]]
        assert ops is None or [name for name in names if name != "Select"] == ops
        expected = expected if y.value.selected else expected[sample_rows]
        for program in (traced, optimized):
            found = run(program, backend, dtype, sample_rows)
            torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * max(expected.abs().max().item(), 1))

    return check


def random_rows(width=WIDTH):
    return torch.randn(sum(LENGTHS), width)


def test_embed_and_select(check):
    x, positions = random_rows(), torch.randn(64, WIDTH)
    check(x, lambda rows: rows, x, [])
    check(x, lambda rows: rows.builder.embed(weight_of(x), weight_of(positions)), x + positions[POSITIONS], ["Embed"])


def test_a_slice_as_the_output(check):
    x = random_rows()
    check(x, lambda rows: rows.split(5, 67)[1].split(30, 37)[0], x[:, 5:35], ["Elementwise"])


@pytest.mark.parametrize("activation", Activation, ids=lambda each: each.name)
def test_activations(check, activation):
    x = 4 * random_rows()
    check(x, lambda rows: rows.activate(activation), FORMULAS[activation](x), ["Elementwise"])


@pytest.mark.parametrize("factor_width", [1, 1100])
def test_elementwise(check, factor_width):
    def write(rows):
        x, factor, addend = rows.split(1100, factor_width, 1100)
        return addend + 0.5 * (factor * x.activate(Activation.TANH))

    rows = random_rows(2200 + factor_width)
    x, factor, addend = rows.split([1100, factor_width, 1100], dim=1)
    check(rows, write, x.tanh() * factor * 0.5 + addend, ["Elementwise"])


@pytest.mark.parametrize("centered", [False, True])
def test_normalize(check, centered):
    def write(rows):
        x, y = rows.split(WIDTH, WIDTH)
        return x + y.normalize(norm)

    rows, norm = random_rows(2 * WIDTH) + 1, random_norm(WIDTH, centered=centered)
    check(rows, write, rows[:, :WIDTH] + normed(rows[:, WIDTH:], norm), ["Normalize"])


def test_linear(check):
    x, weight = random_rows(), torch.randn(101, WIDTH)
    check(x, lambda rows: rows.linear(weight_of(weight)), x @ weight.T, ["Linear"])


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("gated", [False, True])
def test_linear_with_all_that_fuses_into_it(check, gated, centered):
    def write(rows):
        _, x, addend = rows.split(3, WIDTH, 50)
        y = x.normalize(norm).linear(weight_of(weight), bias)
        if gated:
            gate, up = y.split(50, 50)
            return addend + up * gate.activate(Activation.SILU) / 4
        return addend + y.activate(Activation.SILU) / 4

    rows, norm = random_rows(3 + WIDTH + 50), random_norm(WIDTH, centered=centered)
    weight, bias = torch.randn(100 if gated else 50, WIDTH) / 8, torch.randn(100 if gated else 50)
    y = normed(rows[:, 3:-50], norm) @ weight.T + bias
    check(rows, write, rows[:, -50:] + F.silu(y[:, :50]) * (y[:, 50:] if gated else 1) / 4, ["Linear"])


@pytest.mark.parametrize(("renormalized", "has_addend"), [(False, False), (True, True)])
def test_experts(check, renormalized, has_addend):
    def write(rows):
        scores, x = rows.split(5, WIDTH)
        weights = [list(map(weight_of, each)) for each in (ups, downs)]
        y = x.experts(scores, *weights, top_k=2, renormalized=renormalized, activation=Activation.GELU)
        return y + x if has_addend else y

    rows, ups, downs = random_rows(5 + WIDTH), torch.randn(5, 80, WIDTH) / 8, torch.randn(5, WIDTH, 40) / 6
    x, shares = rows[:, 5:], rows[:, :5].softmax(1)
    shares *= shares >= shares.topk(2).values[:, 1:]
    shares /= shares.sum(1, keepdim=True) if renormalized else 1
    gate, up = (x @ ups.mT).chunk(2, dim=2)
    y = (shares.T[..., None] * ((F.gelu(gate) * up) @ downs.mT)).sum(0)
    check(rows, write, y + x if has_addend else y, ["Elementwise", "Experts"])


@pytest.mark.parametrize("renormalized", [False, True])
def test_experts_that_are_chosen_by_biased_sigmoids_and_scaled(check, renormalized):
    def write(rows):
        scores, x = rows.split(5, WIDTH)
        weights = [list(map(weight_of, each)) for each in (ups, downs)]
        settings = {"choice_biases": biases, "expert_scales": scales, "activation": Activation.RELU}
        return x.experts(scores, *weights, top_k=2, renormalized=renormalized, **settings)

    rows, ups, downs = random_rows(5 + WIDTH), torch.randn(5, 80, WIDTH) / 8, torch.randn(5, WIDTH, 40) / 6
    biases, scales = torch.randn(5) / 4, torch.randn(5)
    x, shares = rows[:, 5:], rows[:, :5].sigmoid()
    shares *= shares + biases >= (shares + biases).topk(2).values[:, 1:]
    shares /= shares.sum(1, keepdim=True) if renormalized else 1
    gate, up = (x @ ups.mT).chunk(2, dim=2)
    check(rows, write, ((shares * scales).T[..., None] * ((gate.relu() * up) @ downs.mT)).sum(0), None)


@pytest.mark.parametrize(("num_taps", "width"), [(1, 5), (4, 600), (18, WIDTH)])
def test_convolve(check, num_taps, width):
    x, taps, bias = random_rows(width), torch.randn(num_taps, width), torch.randn(width)
    padded = [F.pad(rows.T, (num_taps - 1, 0)) for rows in x.split(LENGTHS)]
    expected = torch.cat([F.conv1d(rows, taps.T[:, None], bias, groups=width).T for rows in padded])
    check(x, lambda rows: rows.convolve(taps, bias, Activation.SILU), F.silu(expected), ["Convolve"])


@pytest.mark.parametrize("is_tiled", [False, True])
def test_delta_rule(check, is_tiled):
    """Against the rule's other form, in which each row multiplies the state by a matrix."""
    rates = torch.tensor([0.01, 0.2, 1.0, 300.0])
    spec = DeltaSpec(2, 4, 21, 35, rates, torch.tensor([3.0, 0.0, -8.0, 1.0]), random_norm(35), is_tiled)
    widths = [42, 42, 140, 140, 4, 4]
    x = random_rows(sum(widths))
    queries, keys, values, gates, strengths, intervals = x.split(widths, dim=1)
    key_heads = [0, 1, 0, 1] if is_tiled else [0, 0, 1, 1]
    queries, keys = (F.normalize(each.view(-1, 2, 21, 1), dim=2)[:, key_heads] for each in (queries, keys))
    strengths = strengths.sigmoid()[..., None, None]
    decays = (-rates * F.softplus(intervals + spec.interval_biases)).exp()[..., None, None]
    transitions = decays * (torch.eye(21) - strengths * keys @ keys.mT)
    additions = strengths * keys @ values.view(-1, 4, 1, 35)
    states = []
    for position, transition, addition in zip(POSITIONS, transitions, additions, strict=True):
        states.append(transition @ states[-1] + addition if position else addition)
    expected = normed(queries.mT @ torch.stack(states) / 21**0.5, spec.norm).flatten(1) * F.silu(gates)
    check(x, lambda rows: rows.builder.delta_rule(*rows.split(*widths), spec), expected, ["DeltaRule"])


@pytest.mark.parametrize("mean", [False, True])
def test_pool(check, mean):
    x = random_rows()
    expected = torch.stack([rows.mean(0) if mean else rows[0] for rows in x.split(LENGTHS)])
    check(x, lambda rows: rows.pool(mean), expected, ["Pool"], sample_rows=[0, 37, 43])


def rotated(heads, rope):
    """As complex numbers."""
    if rope is None:
        return heads
    part = heads[..., : rope.width]
    pairs = part.unflatten(2, (-1, 2)) if rope.interleaved else part.unflatten(2, (2, -1)).mT
    turns = rope.magnitude * torch.exp(1j * POSITIONS[:, None, None] * rope.frequencies)
    pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * turns)
    return torch.cat([(pairs if rope.interleaved else pairs.mT).flatten(2), heads[..., rope.width :]], dim=2)


def attended(x, spec, over_input=False):
    """The queries as Store leaves them, and the output of Attend."""
    parts = x.split([spec.query_width, spec.kv_width, spec.kv_width], dim=1)
    queries, keys, values = (part.unflatten(1, (-1, spec.head_size)) for part in parts)
    queries = rotated(normed(queries, spec.query_norm), spec.rope)
    keys = rotated(normed(keys, spec.key_norm), spec.rope)
    values = normed(values, spec.value_norm)
    keys, values = (each.repeat_interleave(spec.group_size, dim=1) for each in (keys, values))
    scores, distances = torch.einsum("qhd,khd->hqk", queries, keys), POSITIONS[:, None] - POSITIONS
    if spec.position_bias is not None:
        scores += spec.position_bias[:, 64 - distances]
    scores *= spec.scale
    if spec.soft_cap:
        scores = spec.soft_cap * (scores / spec.soft_cap).tanh()
    is_seen = torch.block_diag(*(torch.ones(length, length) for length in LENGTHS)).bool()
    if not over_input:
        is_seen &= (distances >= 0) & (distances < (spec.window or 64))
    weights = scores.masked_fill(~is_seen, -torch.inf).softmax(2)
    return queries.flatten(1), torch.einsum("hqk,khd->qhd", weights, values).flatten(1)


def qkv_of(rows, spec):
    return rows.split(spec.query_width, spec.kv_width, spec.kv_width)


def qkv_width(spec):
    return spec.query_width + 2 * spec.kv_width


PLAIN = AttentionSpec(num_heads=3, num_kv_heads=1, head_size=44, scale=0.3)


@pytest.mark.parametrize(
    "settings",
    [
        lambda: {"rope": Rope(torch.rand(22))},
        lambda: {"rope": Rope(torch.rand(5), magnitude=1.3), "query_norm": random_norm(44)},
        lambda: {"rope": Rope(torch.rand(22), interleaved=True), "key_norm": random_norm(44, centered=True)},
        lambda: {"rope": Rope(torch.rand(3), interleaved=True), "query_norm": random_norm(3, 44, centered=True)},
        lambda: {"num_kv_heads": 3, "key_norm": random_norm(3, 44)},
        lambda: {"value_norm": random_norm(44)},
    ],
    ids=["rope", "partial", "interleaved", "a norm for each query head", "a norm for each key head", "normed values"],
)
def test_store(check, settings):
    def write(rows):
        queries = rows.builder.store(*qkv_of(rows, spec), spec, layer=0)
        return queries + rows.builder.attend(queries, spec, layer=0)  # which shows the keys and values

    spec = replace(PLAIN, **settings())
    x = random_rows(qkv_width(spec))
    check(x, write, sum(attended(x, spec)), ["Store", "Attend", "Elementwise"])


@pytest.mark.parametrize(
    "settings",
    [dict, lambda: {"window": 5}, lambda: {"soft_cap": 1.5}, lambda: {"position_bias": 4 * torch.randn(3, 128)}],
    ids=["plain", "window", "soft cap", "position bias"],
)
def test_attend(check, settings):
    spec = replace(PLAIN, **settings())
    x = random_rows(qkv_width(spec))
    check(x, lambda rows: rows.builder.attention(*qkv_of(rows, spec), spec), attended(x, spec)[1], ["Store", "Attend"])


def test_attend_over_an_input(check):
    x = random_rows(qkv_width(PLAIN))
    expected = attended(x, PLAIN, over_input=True)[1]
    check(x, lambda rows: rows.builder.encoder_attention(*qkv_of(rows, PLAIN), PLAIN), expected, ["Store", "Attend"])


@pytest.mark.parametrize("sample_rows", [SAMPLED, [0, 1, 2, 36, 37, 38], list(range(44))], ids=["few", "runs", "all"])
def test_a_layer_that_shares_a_cache_is_computed_for_the_sampled_rows_alone(check, sample_rows):
    def write(rows):
        first = rows.builder.attention(*qkv_of(rows, spec), spec)
        return rows.builder.shared_attention(first, spec, layer=0)

    spec = replace(PLAIN, window=9, rope=Rope(torch.rand(22)))
    x = random_rows(qkv_width(spec))
    with_new_queries = torch.cat([attended(x, spec)[1], x[:, spec.query_width :]], dim=1)
    check(x, write, attended(with_new_queries, spec)[1], 2 * ["Store", "Attend"], sample_rows)
    builder = ProgramBuilder()
    program = optimize(builder.finish(write(builder.embed(weight_of(x))).select(), max_positions=64))
    assert [op.out.selected for op in program.attentions] == [False, True]


def test_layers_may_differ_in_their_heads(check):
    def write(rows):
        parts = zip(rows.split(*widths), specs, strict=True)
        stored = [rows.builder.store(*qkv_of(part, spec), spec, layer) for layer, (part, spec) in enumerate(parts)]
        first, second = (rows.builder.attend(stored[layer], specs[layer], layer) for layer in range(2))
        return first + second

    specs = [AttentionSpec(6, 2, 12, 0.3, window=9), AttentionSpec(1, 1, 72, 0.1, rope=Rope(torch.rand(36)))]
    widths = [qkv_width(spec) for spec in specs]
    x = random_rows(sum(widths))
    expected = sum(attended(part, spec)[1] for part, spec in zip(x.split(widths, dim=1), specs, strict=True))
    check(x, write, expected, None)


@pytest.mark.parametrize("seed", range(150))
def test_optimizing_a_random_program_changes_no_result(seed):
    generator, builder = random.Random(seed), ProgramBuilder()
    spec = AttentionSpec(2, 2, 4, 0.5)
    values = [builder.embed(weight_of(random_rows(8)))]

    def pick():
        """Mostly a recent value, so that chains form."""
        return values[-min(int(generator.expovariate(0.8)) + 1, len(values))]

    steps = [
        lambda: [pick() + pick()],
        lambda: [pick() * pick()],
        lambda: [pick() * pick().split(1, 7)[0]],
        lambda: [pick() * 0.7],
        lambda: [pick().activate(generator.choice(list(Activation)))],
        lambda: [pick().normalize(random_norm(8))],
        lambda: [pick().linear(weight_of(torch.randn(8, 8) / 3), torch.randn(8))],
        lambda: pick().linear(weight_of(torch.randn(16, 8) / 3)).split(8, 8)[:: generator.choice([1, -1])],
        lambda: [builder.attention(pick(), pick(), pick(), spec)],
    ]
    for _ in range(generator.randint(1, 9)):
        values += generator.choice(steps)()
    traced = builder.finish(pick().select(), max_positions=64, task="embed")
    expected = run(traced, "reference", "float32", SAMPLED)
    for backend in ["reference", "cpu"] + ["cuda"] * (seed < 8):
        torch.testing.assert_close(run(optimize(traced), backend, "float32", SAMPLED), expected, atol=1e-3, rtol=1e-3)
