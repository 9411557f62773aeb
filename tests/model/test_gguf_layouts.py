"""What the converter's versions and options write differently for one model, and what a hybrid's header must hold."""

import numpy as np
import pytest

from redpoll.model.architectures.build import build_program
from redpoll.model.checkpoint.locate import find_model
from redpoll.model.checkpoint.opener import open_checkpoint
from redpoll.model.errors import StartupError
from redpoll.model.program.ops import Embed, Experts, Linear
from support.engines import load, prompt_logprobs
from support.gguf_files import Contents, Type, original, tiny_gguf
from support.models import oracle, oracle_logprobs, random_tokens

TOKENS = random_tokens(40)
# Sizes at which every matrix has whole blocks of 32.
WIDE = {"hidden_size": 96, "intermediate_size": 64}
WIDE_EXPERTS = WIDE | {"moe_intermediate_size": 32}
WIDE_HEADS = {"head_dim": 32, "linear_value_head_dim": 16}
WIDE_GEMMA = WIDE | {"head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 32}
QWEN35_JOINS = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
EXPERT_JOINS = {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}


def logprobs(contents, path):
    return prompt_logprobs(load(contents.write(path), "reference", cache_tokens=512), TOKENS)


def assert_same_model(first, second, tmp_path):
    np.testing.assert_array_equal(logprobs(first, tmp_path / "first.gguf"), logprobs(second, tmp_path / "second.gguf"))


def joined(contents, joins):
    tensors = dict(contents.tensors)
    for whole, (first, second) in joins.items():
        for name in [name for name in tensors if name.endswith(f".{first}.weight")]:
            parts = [tensors.pop(name), tensors.pop(name.replace(first, second))]
            tensors[name.replace(first, whole)] = np.concatenate(parts, axis=-2)
    assert len(tensors) < len(contents.tensors) or not joins
    return Contents(contents.keys, tensors)


@pytest.mark.parametrize(("name", "joins"), [("qwen3.5", QWEN35_JOINS), ("qwen3.5-moe-vision", EXPERT_JOINS)])
def test_projections_of_one_input_may_be_one_tensor(name, joins, tmp_path):
    assert_same_model(joined(tiny_gguf(name), joins), tiny_gguf(name), tmp_path)


def test_the_first_files_of_qwen3_next_keep_all_of_a_key_heads_outputs_together(tmp_path):
    contents = tiny_gguf("qwen3-next")
    model = oracle(original("qwen3-next")).model
    tensors = {}
    for layer in (0, 2):
        tensors[f"blk.{layer}.ssm_in.weight"] = model.layers[layer].linear_attn.in_proj_qkvz.weight.detach().numpy()
        tensors |= {f"blk.{layer}.attn_qkv.weight": None, f"blk.{layer}.attn_gate.weight": None}
    assert_same_model(contents.changed(tensors=tensors), contents, tmp_path)


def test_layers_that_predict_further_tokens_are_passed_over(tmp_path):
    contents = tiny_gguf("qwen3.5")
    keys = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    keys |= {"qwen35.attention.recurrent_layers": [True, False, True, False]}
    tensors = {name.replace("blk.1.", "blk.3."): values for name, values in contents.tensors.items()}
    tensors |= {"blk.3.nextn.enorm.weight": np.ones(72, np.float32)}
    assert_same_model(contents.changed(keys, tensors), contents, tmp_path)


def test_gemma4s_weights_for_keys_that_are_shared_are_passed_over(tmp_path):
    contents = tiny_gguf("gemma4")
    tensors = {
        f"blk.2.attn_{part}.weight": contents.tensors[f"blk.0.attn_{part}.weight"] for part in ("k", "v", "k_norm")
    }
    assert_same_model(contents.changed(tensors=tensors), contents, tmp_path)


@pytest.mark.parametrize(
    ("name", "settings", "older_keys"),
    [
        ("qwen3.5", {}, {"qwen35.attention.recurrent_layers": None, "qwen35.full_attention_interval": 2}),
        ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 4}, {"smollm3.attention.rope_pattern": None}),
        ("gpt-oss", {}, {"gpt-oss.rope.scaling.yarn_truncate": None}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_older_file_says_less(name, settings, older_keys, tmp_path):
    contents = tiny_gguf(name, **settings)
    assert older_keys.keys() <= contents.keys.keys()
    expected = oracle_logprobs(oracle(original(name, **settings)), TOKENS)
    np.testing.assert_allclose(logprobs(contents.changed(older_keys), tmp_path / "model.gguf"), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "sizes", "joins"),
    [
        ("qwen3.5", WIDE | WIDE_HEADS, QWEN35_JOINS),
        ("qwen3-next", WIDE_EXPERTS | WIDE_HEADS | {"shared_expert_intermediate_size": 32}, EXPERT_JOINS),
        ("gemma4", WIDE_GEMMA, {}),
        ("lfm2-moe", WIDE_EXPERTS, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_matrix_stays_quantized_and_matches_its_values_in_floats(name, sizes, joins, tmp_path):
    contents = joined(tiny_gguf(name, **sizes), joins).quantized(Type.Q5_1)
    program = build_program(open_checkpoint(find_model(str(contents.write(tmp_path / "model.gguf")))))
    weights = [op.weight for op in program.ops if isinstance(op, Linear)]
    weights += [op.tokens for op in program.ops if isinstance(op, Embed)]
    weights += [weight for op in program.ops if isinstance(op, Experts) for weight in op.ups + op.downs]
    assert all(weight.parts for weight in weights)
    expected = logprobs(contents.dequantized(), tmp_path / "floats.gguf")
    np.testing.assert_allclose(logprobs(contents, tmp_path / "quantized.gguf"), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "words"),
    [
        ("qwen3.5", {"qwen35.ssm.group_count": 3}, {}, "ssm.group_count is not a factor of 4"),
        ("qwen3.5", {"qwen35.ssm.inner_size": 81}, {}, "ssm.inner_size is not a multiple of 4"),
        ("qwen3.5", {"qwen35.ssm.conv_kernel": 5}, {}, "blk.0.ssm_conv1d.weight in"),
        ("qwen3.5", {"qwen35.ssm.dt_b_c_rms": True}, {}, "qwen35.ssm.dt_b_c_rms = True"),
        ("qwen3.5", {"qwen35.nextn_predict_layers": 3}, {}, "nextn_predict_layers is not an integer from 0 to 2"),
        ("qwen3.5", {"qwen35.attention.recurrent_layers": [True]}, {}, "recurrent_layers is not 3 finite"),
        ("qwen3.5", {"prism.hadamard.version": 1}, {}, "stored rotated"),
        ("qwen3.5", {}, {"blk.0.ssm_a": np.ones(4, np.float32)}, "blk.0.ssm_a is not negative"),
        ("qwen3.5", {}, {"blk.0.ssm_beta_alpha.weight": np.ones((4, 72), np.float32)}, "is too small for"),
        ("gemma4", {"gemma4.attention.head_count_kv": [2, 0, 2, 2]}, {}, "head_count_kv is not a factor of 6"),
        ("gemma4", {"gemma4.attention.sliding_window_pattern": [True] * 4}, {}, "sliding_window_pattern in"),
        ("gemma4", {"gemma4.attention.shared_kv_layers": 4}, {}, "shared_kv_layers is not an integer from 0 to 3"),
        ("gemma4", {"gemma4.rope.dimension_count_swa": 10}, {}, "rope.dimension_count_swa = 10"),
        ("gemma4", {}, {"rope_freqs.weight": np.full(20, 2, np.float32)}, "scales RoPE"),
        ("lfm2", {"lfm2.attention.head_count_kv": [0, 2, 3]}, {}, "lfm2.attention.head_count_kv in"),
        ("lfm2", {"lfm2.attention.sliding_window": 8}, {}, "lfm2.attention.sliding_window = 8"),
        ("lfm2-moe", {"lfm2moe.expert_gating_func": 1}, {}, "lfm2moe.expert_gating_func = 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_or_not_implemented_is_refused_by_name(name, keys, tensors, words, tmp_path):
    path = tiny_gguf(name).changed(keys, tensors).write(tmp_path / "model.gguf")
    with pytest.raises(StartupError) as caught:
        build_program(open_checkpoint(find_model(str(path))))
    assert words in str(caught.value)
