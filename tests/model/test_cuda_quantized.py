"""The CUDA back end's products with quantized weights, against the same weights dequantized."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from redpoll.model.backends.resources import bytes_of_weights
from redpoll.model.checkpoint.gguf.blocks import BLOCK_TYPES
from redpoll.model.options import BackendOptions
from redpoll.model.program import int8
from redpoll.model.program.ops import Activation, Norm
from redpoll.model.program.quantized import Format
from redpoll.model.program.weight import Weight
from support.quantized import FORMATS, ROWS, Compiled, assert_close, plain, random_quantized

CODED = {name: kind.format for name, kind in BLOCK_TYPES.items()} | {
    "zero points": FORMATS["4 bits, zero points"],
    "one group": Format(8, 4096, 4096, zero=128),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def compiled(table, write, **options):
    return Compiled(table, write, "cuda", gpu_memory_fraction=0.2, **options)


def coding_of(function, weight):
    return function.backend.memory.weights[weight].coding


def random_rows(depth, dtype=torch.float16):
    return plain(torch.randn(ROWS, depth).to(dtype))


@pytest.mark.parametrize("name", CODED)
@pytest.mark.parametrize(("width", "depth"), [(101, 576), pytest.param(64, 40, marks=pytest.mark.slow)])
def test_a_product_uses_the_stored_values(name, width, depth):
    x, weight = random_rows(depth), random_quantized(CODED[name], width, depth)
    product = compiled(x, lambda rows: rows.linear(weight))
    assert coding_of(product, weight).bits == CODED[name].bits
    assert_close(product(), x.read().float() @ weight.read().T, torch.finfo(CODED[name].scale_dtype).eps)


@pytest.mark.parametrize("name", CODED)
def test_a_table_is_looked_up_exactly_but_for_multiplied_scales(name):
    form = CODED[name]
    table = random_quantized(form, ROWS, 600)
    is_multiplied = form.has_multipliers or form.has_offset_multipliers
    tolerance = torch.finfo(form.scale_dtype).eps if is_multiplied else 1e-6
    assert_close(compiled(table, lambda rows: rows)(), table.read(), tolerance)


@pytest.mark.slow
@pytest.mark.usefixtures("ordered_products")
@pytest.mark.parametrize("name", ["Q4_K", "Q5_0", "Q6_K", "Q8_0", "MXFP4", "zero points"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_row_has_the_same_bits_among_any_others(name, dtype):
    x, weight = random_rows(320, dtype), replace(random_quantized(CODED[name], 200, 320), dtype=dtype)
    product = compiled(x, lambda rows: rows.linear(weight))
    alone = product([0])
    assert_close(alone, x.read()[:1].float() @ weight.read().T, 1e-2)
    for count in (9, 17, ROWS):
        assert torch.equal(product(range(count)[::-1])[-1:], alone)


@pytest.mark.parametrize(
    ("names", "bits"), [(("Q4_K", "Q4_K", "Q6_K"), 6), (("Q5_0", "Q4_0", "Q4_1"), 5), (("IQ4_NL", "Q5_K", "Q8_0"), 8)]
)
def test_a_product_of_several_formats_takes_one_that_holds_them_all(names, bits):
    def write(rows):
        gate, up = rows.linear(weight, bias).split(96, 96)
        return gate.activate(Activation.SILU) * up

    weight = Weight.stack(*map(random_quantized, map(CODED.get, names), [70, 26, 96], [512] * 3))
    x, bias = random_rows(512), torch.randn(192)
    gate, up = (x.read().float() @ weight.read().T + bias).chunk(2, dim=1)
    product = compiled(x, write)
    assert coding_of(product, weight).bits == bits
    assert_close(product(), F.silu(gate) * up, 2e-3)


@pytest.mark.parametrize(
    ("form", "quantize"), [(CODED["Q4_0"], "none"), (Format(4, 8, 8), "int8")], ids=["kept", "int8"]
)
@pytest.mark.parametrize("num_rows", [2, ROWS])
def test_a_product_may_take_its_inputs_in_another_order(form, quantize, num_rows):
    weight = random_quantized(form, 64, 160, input_order=torch.randperm(160).int())
    x, scale, shift = torch.randn(ROWS, 160), torch.rand(160) + 0.5, torch.randn(160)
    product = compiled(
        plain(x), lambda rows: rows.normalize(Norm(scale, shift, 1e-5)).linear(weight), quantize=quantize
    )
    assert coding_of(product, weight).bits == (8 if quantize == "int8" else 4)
    assert_close(product(range(num_rows)), F.layer_norm(x[:num_rows], [160], scale, shift) @ weight.read().T, 2e-2)


def test_experts_may_be_quantized_behind_a_router_that_is_not():
    def write(rows):
        return rows.experts(rows.linear(router), ups, downs, top_k=2, renormalized=True, activation=Activation.SILU)

    x, router = random_rows(128), plain((torch.randn(4, 128) / 10).half())
    ups = [random_quantized(CODED["Q4_K"], 128, 128) for _ in range(4)]
    downs = [random_quantized(CODED["Q6_K"], 128, 64) for _ in range(4)]
    mixture = compiled(x, write)
    assert all(coding_of(mixture, weight) for weight in ups + downs)

    rows = x.read().float()
    scores, chosen = (rows @ router.read().float().T).topk(2)
    shares = torch.zeros(ROWS, 4).scatter(1, chosen, scores.softmax(1))
    expected = 0
    for share, up, down in zip(shares.T, ups, downs, strict=True):
        gate, linear = (rows @ up.read().T).chunk(2, dim=1)
        expected += share[:, None] * (F.silu(gate) * linear @ down.read().T)
    assert_close(mixture(), expected, 2e-3)


@pytest.mark.parametrize("form", [Format(4, 8, 8), FORMATS["8 bits, long groups"]], ids=["short groups", "float32"])
@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_a_format_with_no_coding_is_dequantized(form, quantize):
    table = random_quantized(form, ROWS, 384)
    lookup = compiled(table, lambda rows: rows, quantize=quantize)
    assert_close(lookup(), int8.rounded(table.read()) if quantize == "int8" else table.read().half().float(), 1e-6)


@pytest.mark.parametrize(("name", "bits"), [("Q4_0", 4.5), ("Q4_K", 5), ("Q6_K", 7), ("zero points", 4.25)])
def test_weights_take_the_memory_that_was_planned(name, bits):
    table = random_quantized(CODED[name], 128, 1024)
    lookup = compiled(table, lambda rows: rows, quantize="int8")
    planned = bytes_of_weights(lookup.program, BackendOptions("cuda", quantize="int8"), item_size=2)
    assert lookup.backend.memory.weights[table].values.nbytes == planned == table.size * bits / 8
