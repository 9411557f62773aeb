"""Every family, on every back end, against transformers."""

import json
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from redpoll.model.architectures import WRAPPERS, model_type_of
from redpoll.model.architectures.build import family_of
from redpoll.model.errors import StartupError
from redpoll.server.engine.protocol import Request, Sampling
from support.engines import (
    BACKENDS,
    BACKENDS_SLOW_CUDA,
    TUNED_SLOW_CUDA,
    load,
    prompt_logprobs,
    run,
    spoil_cache,
    tokens_of,
)
from support.models import LONGROPE, TINY, edited, oracle, oracle_logprobs, random_tokens, tiny


@pytest.mark.parametrize("backend", BACKENDS_SLOW_CUDA)
@pytest.mark.parametrize("name", TINY)
def test_float32_matches_transformers(name, backend):
    engine, prompt = load(tiny(name), backend, dtype="float32", step_tokens=50, cache_tokens=256), random_tokens(77)
    spoil_cache(engine.backend)
    [updates] = run(engine, [Request(0, prompt, 4, Sampling(top_logprobs=0), score_prompt=True)])
    scores = updates[0].prompt.scores + [update.score for update in updates]
    expected = oracle_logprobs(oracle(tiny(name)), prompt + tokens_of(updates))
    np.testing.assert_allclose([score.logprob for score in scores], expected, atol=2e-4)


@pytest.mark.parametrize("backend", TUNED_SLOW_CUDA)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_sixteen_bits_stay_close(name, dtype, backend):
    folder, prompt = tiny(name, dtype), random_tokens(70)
    errors = prompt_logprobs(load(folder, backend), prompt) - oracle_logprobs(oracle(folder), prompt)
    assert np.abs(errors).mean() < 0.01


@pytest.mark.parametrize("backend", TUNED_SLOW_CUDA)
@pytest.mark.parametrize("name", ["gpt2", "llama-multi-query", "mixtral"])
def test_int8_matches_the_reference_with_rounded_weights(name, backend):
    engines = [load(tiny(name), each, quantize="int8") for each in (backend, "reference")]
    found, expected = (prompt_logprobs(engine, random_tokens(40)) for engine in engines)
    exact = oracle_logprobs(oracle(tiny(name)), random_tokens(40))
    assert 4 * np.abs(found - expected).mean() < np.abs(exact - expected).mean() < 0.05


@pytest.mark.parametrize("name", TINY)
def test_integers_stay_close_whatever_the_cache_held(name):
    engine, prompt = load(tiny(name), step_tokens=50, cache_tokens=256), random_tokens(77)
    spoil_cache(engine.backend)
    [updates] = run(engine, [Request(0, prompt, 30, Sampling(top_logprobs=0), score_prompt=True)])
    scores = updates[0].prompt.scores + [update.score for update in updates]
    expected = oracle_logprobs(oracle(tiny(name)), prompt + tokens_of(updates))
    assert np.abs([score.logprob for score in scores] - expected).mean() < 0.001


@pytest.mark.parametrize("quantize", ["none", "int8"])
@pytest.mark.parametrize("size", [1e-3, 1.0, 1e3])
def test_integer_sums_never_overflow(tmp_path, quantize, size):
    """The worst case: each activation is as large as the rest of its group, and so is the weight that it meets."""
    tensors = oracle(tiny("gpt2")).transformer.state_dict()
    signs = tensors["wte.weight"].sign()
    tensors |= {"wte.weight": size * signs, "ln_f.weight": torch.zeros(72), "ln_f.bias": signs[5] / size / 8}
    save_file(tensors, edited(tiny("gpt2"), tmp_path) / "model.safetensors")
    expected = (signs @ signs[5] / 8).log_softmax(0)[[5, 6]]
    np.testing.assert_allclose(prompt_logprobs(load(tmp_path, quantize=quantize), [0, 5, 6]), expected, atol=0.05)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("num_kv_heads", [1, 2])
def test_grouped_gpt2_equals_its_twin_with_repeated_heads(tmp_path, backend, num_kv_heads):
    twin, prompt = oracle(tiny("gpt2")), random_tokens(40)
    grouped = {name: tensor.clone() for name, tensor in twin.transformer.state_dict().items()}
    for name, tensor in twin.transformer.state_dict().items():
        if "c_attn" in name:
            heads = tensor.unflatten(-1, (3, num_kv_heads, -1, 18))  # [..., qkv, group, member, head_size]
            heads[..., 1:, :, :, :] = heads[..., 1:, :, :1, :].clone()
            grouped[name] = torch.cat([tensor[..., :72], heads[..., 1:, :, 0, :].flatten(-3)], dim=-1)
    save_file(grouped, edited(tiny("gpt2"), tmp_path, num_key_value_heads=num_kv_heads) / "model.safetensors")
    found = prompt_logprobs(load(tmp_path, backend, dtype="float32"), prompt)
    np.testing.assert_allclose(found, oracle_logprobs(twin, prompt), atol=2e-4)


@pytest.mark.parametrize("name", TINY)
def test_a_key_that_is_left_out_has_the_default_that_transformers_gives_it(name):
    model_type = model_type_of({"model_type": TINY[name][0]})
    config = transformers.AutoConfig.for_model(model_type)
    if wrapper := WRAPPERS.get(TINY[name][0]):
        whole = transformers.AutoConfig.for_model(TINY[name][0])
        assert (wrapper.text_types[0], wrapper.ties_embeddings) == (
            whole.text_config.model_type,
            whole.tie_word_embeddings,
        )
    rope = getattr(config, "rope_parameters", None) or {}
    theirs = config.to_dict() | rope.get("full_attention", rope)
    ours = {key: value for key, value in family_of(model_type).defaults.items() if value is not None and key in theirs}
    if theirs.get("use_sliding_window") is False:  # it then forgets the window's size
        ours.pop("sliding_window", None)
    assert ours == {key: theirs[key] for key in ours}
    assert "vocab_size" in ours
    assert wrapper or "tie_word_embeddings" in ours


def test_experts_that_are_stored_transposed_as_qwen3_vls_are_published(tmp_path):
    model, prompt = oracle(tiny("qwen3-vl-moe")), random_tokens(40)
    tensors = {name: each.mT.contiguous() if ".experts." in name else each for name, each in model.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    model.config.save_pretrained(tmp_path)
    found = prompt_logprobs(load(tmp_path, dtype="float32"), prompt)
    np.testing.assert_allclose(found, oracle_logprobs(model, prompt), atol=2e-4)


@pytest.mark.parametrize(
    ("name", "dropped", "older"),
    [
        ("gemma4", "per_layer_config", {"global_head_dim": 40}),
        ("lfm2", "layer_types", {"full_attn_idxs": [1], "block_ff_dim": 100, "intermediate_size": 7}),
        ("qwen3-next", "layer_types", {"full_attention_interval": 2}),
    ],
)
def test_the_published_spelling_of_layers_means_the_same(tmp_path, name, dropped, older):
    folders = edited(tiny(name), tmp_path, [dropped], **older), tiny(name)
    found, expected = (prompt_logprobs(load(each, "reference"), random_tokens(30)) for each in folders)
    assert (found == expected).all()


def test_rope_is_right_past_the_positions_that_are_filled_in_at_once(tmp_path):
    folder, prompt = edited(tiny("gemma4"), tmp_path, max_position_embeddings=4096), random_tokens(2100)
    found = prompt_logprobs(load(folder, dtype="float32"), prompt)
    np.testing.assert_allclose(found, oracle_logprobs(oracle(folder), prompt), atol=1e-3)


def test_the_older_spelling_of_rope_means_the_same(tmp_path):
    scaling = dict(TINY["llama3"][1]["rope_parameters"])
    old = edited(
        tiny("llama3"), tmp_path, ["rope_parameters"], rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling
    )
    found, expected = (prompt_logprobs(load(each, "reference"), random_tokens(90)) for each in (old, tiny("llama3")))
    assert (found == expected).all()


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("gpt2", {"num_key_value_heads": 2}, r"c_attn.weight has shape \[72, 216\]"),  # heads are never pooled
        ("gpt2", {"activation_function": "mish"}, "'mish' is not supported"),
        ("llama2", {"model_type": "mamba"}, "'mamba' is not supported"),
        ("llama2", {"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ("llama2", {"rope_parameters": {"rope_type": "axial"}}, "'axial' is not supported"),
        ("llama2", {"rope_parameters": {"rope_type": "yarn"}}, "lacks 'factor'"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("phi4-mini", {"rope_parameters": LONGROPE | {"short_factor": [1.0]}}, "short_factor"),
        ("llama2", {"quantization_config": {"bits": 4}}, "quantized"),
        ("mistral3-vision", {"text_config": {"model_type": "gemma2"}}, "not supported inside"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size in per_layer_config"),
        ("gemma4", {"num_kv_shared_layers": 3}, "no keys to share"),
        ("qwen3.5", {"layer_types": 3 * ["sliding_attention"]}, "in layer_types"),
        ("qwen3.5", {"linear_num_key_heads": 3}, "cannot share"),
        ("llama2", {"hidden_size": None}, "config.json"),
    ],
)
def test_what_cannot_run_exactly_is_refused(tmp_path, name, changes, complaint):
    with pytest.raises(StartupError, match=complaint):
        load(edited(tiny(name), tmp_path, **changes), "reference")


@pytest.mark.parametrize("backend", BACKENDS_SLOW_CUDA)
def test_longrope_takes_its_long_factors_only_for_a_longer_max_context(tmp_path, backend):
    folder, prompt = edited(tiny("phi4-mini"), tmp_path, original_max_position_embeddings=24), random_tokens(40)
    short, long = (load(folder, backend, dtype="float32", max_context=each) for each in (None, 48))
    assert (short.backend.capacity.max_context, long.backend.capacity.max_context) == (24, 48)
    model = oracle(folder)
    np.testing.assert_allclose(prompt_logprobs(short, prompt[:20]), oracle_logprobs(model, prompt[:20]), atol=2e-4)
    # transformers goes by the length of each sequence, so a short one is compared with the start of a long one.
    expected = oracle_logprobs(model, prompt)
    np.testing.assert_allclose(prompt_logprobs(long, prompt[:20]), expected[:19], atol=2e-4)
    np.testing.assert_allclose(prompt_logprobs(long, prompt), expected, atol=2e-4)


def test_yarn_that_is_added_to_a_config_extends_its_context(tmp_path):
    folder, prompt = edited(tiny("qwen3-yarn"), tmp_path, max_position_embeddings=64), random_tokens(256)
    found = prompt_logprobs(load(folder, dtype="float32"), prompt)
    np.testing.assert_allclose(found, oracle_logprobs(oracle(folder), prompt), atol=2e-4)


def test_a_shard_outside_the_folder_is_refused(tmp_path):
    index = edited(tiny("gpt2"), tmp_path) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"wte.weight": "../other.safetensors"}}))
    with pytest.raises(StartupError, match="outside its folder"):
        load(tmp_path, "reference")


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has two vector widths")
def test_the_kernels_for_avx2():
    """A machine with AVX-512 would otherwise never run them."""
    variables = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "",
        __file__,
        __file__.replace("test_architectures", "test_quantized_kernels"),
        "-k",
        "cpu and (float32_matches or int8) or integer or quantized_kernels",
    ]
    assert subprocess.run(command, env=variables).returncode == 0
