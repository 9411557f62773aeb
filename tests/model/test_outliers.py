"""A channel may be scaled up on one side of a product and down on the other. The integers must not mind."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from redpoll.model.architectures.build import build_program
from redpoll.model.backends import create_backend
from redpoll.model.checkpoint.reader import Checkpoint
from redpoll.model.options import BackendOptions
from redpoll.model.program.ops import Store
from redpoll.server.engine.engine import Engine
from support.engines import TUNED, load, prompt_logprobs
from support.models import oracle, oracle_logprobs, random_tokens, tiny

PROMPT = random_tokens(100)


def in_a_norm(model, factor):
    for layer in model.model.layers:
        layer.input_layernorm.weight[5] *= factor
        for name in "qkv":
            getattr(layer.self_attn, f"{name}_proj").weight[:, 5] /= factor


def in_the_last_norm(model, factor):
    model.model.norm.weight[[3, 70]] *= factor
    model.lm_head.weight[:, [3, 70]] /= factor


def in_the_mlp(model, factor):
    for layer in model.model.layers:
        layer.mlp.up_proj.weight[9] *= factor
        layer.mlp.down_proj.weight[:, 9] /= factor


def in_many_channels(model, factor):
    factors = factor ** torch.rand(100, generator=torch.Generator().manual_seed(0))
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.mul_(factors[:, None] / factor**0.5)
        layer.mlp.down_proj.weight.div_(factors / factor**0.5)


def in_the_values(model, factor):
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.v_proj.weight[4 :: attention.head_dim] *= factor
        attention.o_proj.weight[:, 4 :: attention.head_dim] /= factor


def in_the_keys(model, factor):
    for layer in model.model.layers:
        attention, half = layer.self_attn, layer.self_attn.head_dim // 2
        is_normed = hasattr(attention, "k_norm")
        (attention.k_norm if is_normed else attention.k_proj).weight[2::half] *= factor
        (attention.q_norm if is_normed else attention.q_proj).weight[2::half] /= factor


def in_the_experts(model, factor):
    for layer in model.model.layers:
        experts = layer.mlp.experts
        layer.post_attention_layernorm.weight[5] *= factor
        layer.mlp.gate.weight[:, 5] /= factor
        experts.gate_up_proj[:, :, 5] /= factor
        for expert in range(5):
            experts.gate_up_proj[expert, 100 + expert] *= factor
            experts.down_proj[expert, :, expert] /= factor


def in_the_residual_stream(model, factor):
    """The norms then see little else, so this is another function, and their other weights make up for it."""
    model.model.embed_tokens.weight[:, 7] = max(factor, 1 / factor)
    for name, weight in model.named_parameters():
        if name.endswith(("layernorm.weight", "model.norm.weight")):
            weight *= max(factor, 1 / factor) / 8
            weight[7] = 0.1


@pytest.mark.parametrize("factor", [30, 1e3, 1e4, 1e-3])
@pytest.mark.parametrize(
    ("name", "disturb"),
    [
        *(("llama2", each) for each in (in_a_norm, in_the_last_norm, in_the_mlp, in_many_channels, in_the_keys)),
        ("llama2", in_the_residual_stream),
        ("mistral", in_the_values),
        ("qwen3", in_the_keys),
        ("mixtral", in_the_experts),
    ],
)
def test_an_outlier_costs_no_accuracy(tmp_path, name, disturb, factor):
    model = oracle(tiny(name))
    with torch.no_grad():
        disturb(model, factor)
    model.save_pretrained(tmp_path)
    errors = prompt_logprobs(load(tmp_path), PROMPT) - oracle_logprobs(model, PROMPT)
    halved = oracle(tiny(name)).half()
    halved.set_experts_implementation("eager")
    in_float16 = oracle_logprobs(halved, PROMPT) - oracle_logprobs(oracle(tiny(name)), PROMPT)
    print(f"{np.abs(errors).mean():.5f}, and float16 with no outlier {np.abs(in_float16).mean():.5f}")
    assert np.abs(errors).mean() < min(0.001, np.abs(in_float16).mean())


@pytest.mark.parametrize("backend", TUNED)
@pytest.mark.parametrize("without", ["query_norm", "key_norm", None])
def test_each_head_norm_keeps_its_own_shift_and_epsilon(backend, without):
    program = build_program(Checkpoint(tiny("qwen3")))
    for index, op in enumerate(program.decoder):
        if isinstance(op, Store):
            query_norm = replace(op.spec.query_norm, shift=op.spec.key_norm.scale - 1)
            key_norm = replace(op.spec.key_norm, shift=op.spec.query_norm.scale - 1, epsilon=0.5)
            norms = {"query_norm": query_norm, "key_norm": key_norm} | ({without: None} if without else {})
            program.decoder[index] = replace(op, spec=replace(op.spec, **norms))
    options = BackendOptions(dtype="float32", step_tokens=32, cache_tokens=256)
    engines = [Engine(create_backend(program, replace(options, backend=each)), 301) for each in (backend, "reference")]
    np.testing.assert_allclose(*(prompt_logprobs(engine, PROMPT[:20]) for engine in engines), atol=2e-4)
