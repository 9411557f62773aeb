"""What transformers acts on in a model's files, we act on or refuse. What it ignores, we ignore."""

import json
import shutil

import numpy as np
import peft
import pytest
import safetensors
import torch
import transformers
from safetensors.torch import load_file, save_file

from redpoll.model.errors import StartupError
from support.engines import load, prompt_logprobs
from support.models import GEMMA3, LLAMA, LONGROPE, VOCAB, YARN, edited, oracle, oracle_logprobs, random_tokens, tiny

PROMPT = random_tokens(70)
MIXED = ["full_attention", "sliding_attention"]
OLDER_GEMMA3 = {
    "layer_types": None,
    "rope_parameters": None,
    "sliding_window_pattern": 2,
    "rope_theta": 900.0,
    "rope_local_base_freq": 40.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}
STRAY = {"attention_bias": True, "mlp_bias": True}


def assert_matches(folder, model):
    found = prompt_logprobs(load(folder, "reference"), PROMPT)
    np.testing.assert_allclose(found, oracle_logprobs(model, PROMPT), atol=3e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mistral", {"layer_types": MIXED}),
        ("mistral", STRAY | {"use_sliding_window": False, "max_window_layers": 1}),
        ("qwen2", STRAY | {"layer_types": MIXED[::-1]}),
        ("llama2", {"use_sliding_window": True, "sliding_window": 8, "type": "linear", "factor": 4}),
        ("llama2", {"partial_rotary_factor": 0.5, "rope_interleaved": True, "final_logit_softcapping": 1}),
        ("llama2", {"tie_word_embeddings": True}),  # but the file holds a head of its own
        ("llama3", {"original_max_position_embeddings": 16}),
        ("mixtral", {"norm_topk_prob": False, "mlp_only_layers": [0], "moe_intermediate_size": 7}),
        ("qwen3-moe", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}),
        ("gpt2", {"num_attention_heads": 2}),
        ("llama2", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
        ("llama2", {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False}}),
        ("llama2", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("llama2", {"rope_scaling": YARN | {"attention_factor": 0.8, "factor": None}}),
        ("neox", {"rope_parameters": None, "rotary_pct": 0.5, "rotary_emb_base": 300, "rope_theta": 7.0}),
        ("neox", {"rope_scaling": YARN, "rotary_pct": 0.5, "num_key_value_heads": 1, "sliding_window": 4}),
        ("phi3", STRAY | {"rope_parameters": None, "partial_rotary_factor": 0.5, "layer_types": MIXED}),
        ("phi4-mini", {"rope_parameters": LONGROPE | {"rope_type": "su", "attention_factor": 1.4}}),
        ("gemma2", {"layer_types": None, "attn_logit_softcapping": None, "hidden_act": "relu", "mlp_bias": True}),
        ("gemma3", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
        ("gemma3", OLDER_GEMMA3),
        (
            "gemma3-vision",
            {"text_config": GEMMA3 | OLDER_GEMMA3 | {"vocab_size": VOCAB, "final_logit_softcapping": 2.0}},
        ),
        ("olmo3", {"layer_types": None, "rope_parameters": None, "rope_theta": 5e5, "rope_scaling": YARN}),
        ("olmo2", {"sliding_window": 4, "layer_types": MIXED, "mlp_bias": True}),
        ("smollm3", {"no_rope_layers": [0, 1], "layer_types": None}),
        ("qwen2-moe", {"norm_topk_prob": True, "layer_types": None, "qkv_bias": False}),
        ("bigcode", {"scale_attn_by_inverse_layer_idx": True}),
    ],
    ids=str,
)
def test_a_key_means_what_it_means_to_transformers(tmp_path, name, changes):
    assert_matches(edited(tiny(name), tmp_path, **changes), oracle(tmp_path))


@pytest.mark.parametrize(
    "changes",
    [
        {"is_causal": False},
        {"per_layer_config": {"0": {"sliding_window": 4}}},
        {"layer_types": ["chunked_attention"] * 2},
        {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}},
    ],
    ids=str,
)
def test_a_key_that_is_not_implemented_is_refused_by_name(tmp_path, changes):
    with pytest.raises(StartupError, match=next(iter(changes))):
        load(edited(tiny("qwen3"), tmp_path, **changes), "reference")


def test_one_rope_for_a_family_that_has_two_is_refused(tmp_path):
    with pytest.raises(StartupError, match="rope_parameters"):
        load(edited(tiny("olmo3"), tmp_path, rope_parameters=YARN), "reference")


def test_an_adapters_vision_tower_is_passed_over_whatever_the_base_calls_it(tmp_path):
    model = adapted("gemma3-vision", tmp_path, target_modules=["q_proj"])
    shards = tiny("gemma3-vision").glob("*.safetensors")
    tensors = {key: value for shard in shards for key, value in load_file(shard).items() if "vision" not in key}
    save_file(tensors, edited(tiny("gemma3-vision"), tmp_path) / "model.safetensors")
    assert_matches(tmp_path, model)


def test_a_classifier_is_not_served_as_a_language_model(tmp_path):
    with pytest.raises(StartupError, match="GPT2ForSequenceClassification"):
        load(edited(tiny("gpt2"), tmp_path, architectures=["GPT2ForSequenceClassification"]), "reference")


def test_the_config_may_name_the_weights(tmp_path):
    model = oracle(tiny("llama2"))
    model.lm_head.weight.data *= 2
    save_file(
        model.state_dict(), edited(tiny("llama2"), tmp_path, transformers_weights="b.safetensors") / "b.safetensors"
    )
    assert_matches(tmp_path, model)


def adapted(name, folder, **settings):
    torch.manual_seed(1)
    model = peft.get_peft_model(oracle(tiny(name)), peft.LoraConfig(r=4, lora_alpha=6, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_beside_its_base", [False, True])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama2", {"target_modules": "all-linear", "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.mlp.*": 20}}),
        ("llama2", {"target_modules": ["q_proj", "down_proj"], "use_dora": True, "use_rslora": True}),
        ("llama3", {"target_modules": ["embed_tokens", "k_proj"]}),  # its head is tied
        ("llama3", {"target_modules": ["lm_head"], "modules_to_save": ["norm"]}),
        ("llama3", {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]}),
        ("neox", {"target_modules": ["query_key_value", "lm_head"]}),  # its file has another name for the head
        ("gemma3-vision", {"target_modules": ["q_proj", "down_proj"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
    ],
    ids=lambda value: str(value)[:50],
)
def test_an_adapter_is_merged(tmp_path, name, settings, is_beside_its_base):
    model = adapted(name, tmp_path, **settings)
    if is_beside_its_base:
        shutil.copytree(tiny(name), tmp_path, dirs_exist_ok=True)
    assert_matches(tmp_path, model)
    errors = prompt_logprobs(load(tmp_path), PROMPT) - oracle_logprobs(model, PROMPT)
    assert np.abs(errors).mean() < 0.002


@pytest.mark.parametrize(
    "changes", [{"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"layer_replication": [[0, 2]]}]
)
def test_other_adapters_are_refused_by_name(tmp_path, changes):
    adapted("llama2", edited(tiny("llama2"), tmp_path), target_modules=["q_proj"])
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(StartupError, match=next(iter(changes))):
        load(tmp_path, "reference")


def test_a_file_of_many_tensors_is_not_opened_for_each(tmp_path, monkeypatch):
    settings = LLAMA | {"num_experts": 64, "moe_intermediate_size": 8, "vocab_size": 301}
    transformers.AutoModelForCausalLM.from_config(transformers.Qwen3MoeConfig(**settings)).save_pretrained(tmp_path)
    opened, real = [], safetensors.safe_open
    monkeypatch.setattr(safetensors, "safe_open", lambda *given: opened.append(given) or real(*given))
    load(tmp_path)
    assert 0 < len(opened) < 5
