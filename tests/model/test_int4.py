"""--quantize int4."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from redpoll.model.architectures.build import build_program, trace_program
from redpoll.model.backends.resources import bytes_of_weights
from redpoll.model.checkpoint.reader import Checkpoint, RandomCheckpoint
from redpoll.model.options import BackendOptions
from redpoll.model.program.int4 import rounded
from redpoll.model.program.ops import Linear, Norm
from redpoll.server.cli.bench.engine import shapes
from support.engines import TUNED_SLOW_CUDA, load, prompt_logprobs
from support.models import TINY, random_tokens, tiny
from support.quantized import FORMATS, plain, random_quantized

Q4_K_M_BYTES = 1_055_608_960  # of SmolLM2-1.7B's file
SMOL_1_7B = shapes()["smollm2-135m"] | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def relative_error(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("bits", [4, 5, 6])
@pytest.mark.parametrize("size", [1e-4, 0.02, 1e3])
def test_it_rounds_better_than_a_scale_taken_from_each_peak(bits, size):
    weight = size * torch.randn(300, 608)
    groups = weight.view(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -(2 ** (bits - 1))
    naive = (groups / scales).round().clamp(max=2 ** (bits - 1) - 1) * scales
    assert relative_error(rounded(plain(weight), bits).read(), weight) < relative_error(naive, groups)


def test_inputs_that_a_norm_enlarges_are_rounded_more_finely():
    weight, scale = torch.randn(64, 512), torch.ones(512)
    scale[::32] = 10
    even, weighted = (rounded(plain(weight), 4, norm).read() for norm in (None, Norm(scale, None, 1e-5)))
    assert relative_error(weighted * scale, weight * scale) < 0.8 * relative_error(even * scale, weight * scale)


def test_zeros_stay_zeros_and_nan_is_not_hidden():
    weight = torch.randn(3, 70)
    weight[0] = weight[1, 32:64] = 0
    weight[2, 5] = torch.nan
    found = rounded(plain(weight), 4).read()
    assert not found[weight == 0].any()
    assert found.isfinite().all(1).tolist() == [True, True, False]


def test_rows_are_the_same_however_they_are_read_and_the_matrix_is_read_once():
    tensor, reads = torch.randn(40, 300), []
    [part] = rounded(replace(plain(tensor), read=lambda: reads.append(1) or tensor), 5).parts
    pieces = [part.read(start, start + 8).dequantize() for start in range(0, 40, 8)]
    assert len(reads) == 1
    assert torch.equal(torch.cat(pieces), part.read(0, 40).dequantize())


def test_a_weight_that_is_quantized_already_stays_as_it_is():
    weight = random_quantized(FORMATS["8 bits"], 32, 64)
    assert rounded(weight, 4) is weight


@pytest.mark.parametrize("name", TINY)
def test_all_but_routers_are_rounded_and_what_was_tied_stays_so(name):
    exact, program = (build_program(Checkpoint(tiny(name)), quantize=each) for each in ("none", "int4"))
    assert len(program.weights) == len(exact.weights)
    scores = {getattr(op, "scores", None) for op in program.ops}
    routers = {op.weight for op in program.ops if isinstance(op, Linear) and op.out in scores}
    assert {weight for weight in program.weights if not weight.parts} == routers


def test_inspection_sees_the_weights_that_are_served():
    traced, served = (each(Checkpoint(tiny("gpt2")), quantize="int4") for each in (trace_program, build_program))
    for one, other in zip(traced.weights, served.weights, strict=True):
        assert torch.equal(one.read(), other.read())


def test_smollm2_is_no_larger_than_its_q4_k_m_file():
    program = build_program(RandomCheckpoint(SMOL_1_7B, torch.device("cpu")), quantize="int4")
    assert 0.95 * Q4_K_M_BYTES < bytes_of_weights(program, BackendOptions("cpu"), item_size=2) < Q4_K_M_BYTES


@pytest.mark.parametrize("backend", TUNED_SLOW_CUDA)
@pytest.mark.parametrize("name", ["gpt2", "llama3", "mixtral"])
def test_a_tuned_back_end_matches_the_reference_with_rounded_weights(name, backend):
    settings = [(backend, "int4"), ("reference", "int4"), ("reference", "none")]
    engines = [load(tiny(name), each, quantize=quantize) for each, quantize in settings]
    found, expected, exact = (prompt_logprobs(engine, random_tokens(40)) for engine in engines)
    assert 3 * np.median(np.abs(found - expected)) < np.median(np.abs(exact - expected)) < 0.5
