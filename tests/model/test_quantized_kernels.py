"""The CPU's products with quantized weights, against the same weights dequantized."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from redpoll.model.arithmetic import ceil_div
from redpoll.model.backends.resources import bytes_of_weights
from redpoll.model.checkpoint.gguf.blocks import BLOCK_TYPES
from redpoll.model.options import BackendOptions
from redpoll.model.program.ops import Activation, Norm
from redpoll.model.program.quantized import Format, Quantized, QuantizedPart
from redpoll.model.program.weight import Weight
from support.engines import load, prompt_logprobs
from support.gguf_files import quantized_gguf
from support.models import random_tokens
from support.quantized import FORMATS, ROWS, Compiled, assert_close, plain, random_quantized
from support.quantizers import Awq, Gptq, quantized


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def exact_table(integers):
    """The int8s times a power of two for each row. Any other table would be rounded as it is packed."""
    scales = 2.0 ** -torch.randint(5, 9, (ROWS, 1)).expand(-1, ceil_div(integers.shape[1], 32))
    form = FORMATS["8 bits"]
    codes = (integers + 128).to(torch.uint8)
    part = QuantizedPart(form, ROWS, lambda start, end: Quantized(form, codes[start:end], scales[start:end].half()))
    return Weight.quantized(part, integers.shape[1], torch.float16)


def exact_rows(depth):
    """Every 32 have a 127, so that the kernels' own rounding leaves them as they are."""
    integers = torch.randint(-127, 128, (ROWS, depth))
    integers[:, ::32] = 127
    return exact_table(integers)


def rounded_to_int8(x):
    slices = x.unflatten(1, (-1, 32))
    scales = slices.abs().amax(2, keepdim=True) / 127
    return ((slices / scales).round() * scales).flatten(1)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("width", "depth"), [(101, 576), (32, 256), (64, 40)])
def test_a_product_uses_the_stored_values_exactly(name, width, depth):
    x, weight = exact_rows(depth), random_quantized(FORMATS[name], width, depth)
    product = Compiled(x, lambda rows: rows.linear(weight))
    assert weight in product.coded
    assert_close(product(), x.read() @ weight.read().T, 1e-5)


@pytest.mark.parametrize("name", FORMATS)
def test_the_largest_sums_do_not_overflow(name):
    x = exact_table(127 * torch.randn(ROWS, 1).sign().expand(-1, 256))
    weight = random_quantized(FORMATS[name], 64, 256, largest=True)
    assert_close(Compiled(x, lambda rows: rows.linear(weight))(), x.read() @ weight.read().T, 1e-5)


@pytest.mark.parametrize("name", FORMATS)
def test_a_table_is_looked_up_exactly(name):
    table = random_quantized(FORMATS[name], ROWS, 600)
    assert_close(Compiled(table, lambda rows: rows)(), table.read(), 1e-6)


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_has_the_same_bits_among_any_others(name):
    table, weight = plain(torch.randn(ROWS, 320)), random_quantized(FORMATS[name], 200, 320)
    alone = Compiled(table, lambda rows: rows.linear(weight), threads=1)([0])
    product = Compiled(table, lambda rows: rows.linear(weight), threads=2)
    for count in [*range(1, 15), ROWS]:
        assert torch.equal(product(range(count))[:1], alone)
        assert torch.equal(product(range(count)[::-1])[-1:], alone)


@pytest.mark.parametrize(("widths", "is_coded"), [((64, 32, 96), True), ((70, 26, 96), False)])
def test_a_gated_product_may_mix_formats(widths, is_coded):
    def write(rows):
        gate, up = rows.linear(weight, bias).split(96, 96)
        return gate.activate(Activation.SILU) * up

    forms = [FORMATS[name] for name in ("4 bits, two levels", "8 bits", "6 bits")]
    weight = Weight.stack(*map(random_quantized, forms, widths, [512] * 3))
    x, bias = exact_rows(512), torch.randn(192)
    gate, up = (x.read() @ weight.read().T + bias).chunk(2, dim=1)
    product = Compiled(x, write)
    assert (weight in product.coded) == is_coded
    assert_close(product(), F.silu(gate) * up, 1e-3)


@pytest.mark.parametrize("depth", [80, 320])
@pytest.mark.parametrize("is_shared", [True, False], ids=["one order", "two orders"])
def test_a_product_may_take_its_inputs_in_another_order(depth, is_shared):
    def write(rows):
        return rows.normalize(Norm(scale, None, 0.0)).linear(weight)

    first, second = (torch.randperm(depth).int() for _ in range(2))
    orders = [first, first.clone() if is_shared else second]
    weight = Weight.stack(*(random_quantized(FORMATS["4 bits"], 64, depth, input_order=each) for each in orders))
    x, scale = torch.randn(ROWS, depth), torch.rand(depth) + 0.5
    product = Compiled(plain(x), write)
    assert (weight in product.coded) == is_shared
    assert_close(product(), F.rms_norm(x, [depth], scale) @ weight.read().T, 1e-2)
    assert torch.equal(product(range(3)), product()[:3])


def test_experts_may_be_quantized_behind_a_router_that_is_not():
    def write(rows):
        return rows.experts(rows.linear(router), ups, downs, top_k=2, renormalized=True, activation=Activation.SILU)

    x, router = exact_rows(128), plain(torch.randn(4, 128) / 10)
    ups = [random_quantized(FORMATS["4 bits"], 128, 128) for _ in range(4)]
    downs = [random_quantized(FORMATS["6 bits"], 128, 64) for _ in range(4)]
    mixture = Compiled(x, write)
    assert mixture.coded.keys() == {x, *ups, *downs}

    scores, chosen = (x.read() @ router.read().T).topk(2)
    shares = torch.zeros(ROWS, 4).scatter(1, chosen, scores.softmax(1))
    expected = 0
    for share, up, down in zip(shares.T, ups, downs, strict=True):
        gate, linear = (x.read() @ up.read().T).chunk(2, dim=1)
        expected += share[:, None] * (rounded_to_int8(F.silu(gate) * linear) @ down.read().T)
    assert_close(mixture(), expected, 2e-3)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(value):
    weight, factors = random_quantized(FORMATS["4 bits"], 64, 64), torch.ones(64, 64)
    factors[3, 40] = value

    def write(rows):
        return rows.builder.embed(plain(torch.ones(ROWS, 64)), plain(factors)).linear(weight)

    is_finite = Compiled(plain(torch.ones(ROWS, 64)), write)().isfinite()
    assert not is_finite[3].any()
    assert is_finite.sum() == 64 * (ROWS - 1)


def test_a_format_with_no_kernel_is_dequantized():
    x, weight = exact_rows(64), random_quantized(Format(8, 16, 16, zero=128), 64, 64)
    product = Compiled(x, lambda rows: rows.linear(weight))
    assert weight not in product.coded
    assert_close(product(), x.read() @ weight.read().T, 1e-3)


@pytest.mark.parametrize(("name", "bits"), [("4 bits", 4.5), ("4 bits, two levels", 4.625), ("6 bits", 6.5625)])
def test_weights_take_the_memory_that_was_planned(name, bits):
    table = random_quantized(FORMATS[name], 128, 1024)
    lookup = Compiled(table, lambda rows: rows)
    [size] = np.diff(lookup.coded[table].starts[[0, -1]])
    assert size == bytes_of_weights(lookup.program, BackendOptions("cpu"), item_size=2) == table.size * bits / 8


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_each_gguf_type_keeps_its_codes(name):
    x, weight = exact_rows(512), random_quantized(BLOCK_TYPES[name].format, 64, 512)
    product = Compiled(x, lambda rows: rows.linear(weight))
    assert weight in product.coded
    assert_close(product(), x.read() @ weight.read().T, 1e-5)


def assert_near_the_reference(model):
    """All that differs is the rounding of activations to int8."""
    engine, tokens = load(model), random_tokens(70)
    assert engine.backend.lowering.weights.coded
    errors = prompt_logprobs(engine, tokens) - prompt_logprobs(load(model, "reference"), tokens)
    assert np.median(np.abs(errors)) < 0.1


@pytest.mark.parametrize(("name", "kind"), [("llama2", "Q4_0"), ("llama3", "MXFP4"), ("mixtral", "Q5_1")])
def test_a_gguf_model_is_near_the_reference(name, kind):
    assert_near_the_reference(quantized_gguf(name, kind))


@pytest.mark.parametrize(
    ("name", "quantizer"), [("qwen2", Awq()), ("gpt2", Gptq(sym=False, bits=8)), ("llama2", Gptq(desc_act=True))]
)
def test_quantized_safetensors_are_near_the_reference(tmp_path, name, quantizer):
    folder, _ = quantized(name, tmp_path, quantizer)
    assert_near_the_reference(folder)
