"""Real models by name, tiny random ones in every family, and transformers as their oracle."""

import copy
import json
import random
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers

from redpoll.model.architectures import WRAPPERS

SMOL, GPT2, DISTIL = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "distilbert/distilgpt2"
EMBED, RERANK = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
FLAN, PYTHIA = "google/flan-t5-small", "EleutherAI/pythia-160m"

# No size is a multiple of a vector's, so every kernel meets its ragged edge.
VOCAB = 301
LLAMA = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.1, 1.3, 1.9],
    "long_factor": [1.5, 4.0, 9.0],
}
MIXED_LAYERS = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = LLAMA | {"head_dim": 20, "query_pre_attn_scalar": 9, "sliding_window": 21}
GEMMA3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
}
GEMMA3 = GEMMA | MIXED_LAYERS | {"rope_parameters": GEMMA3_ROPE}
SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
PIXTRAL = SIGLIP | {"head_dim": 8}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "deepstack_visual_indexes": [0]}
QWEN_VL = LLAMA | {"vocab_size": VOCAB, "head_dim": 24}
QWEN_VL |= {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [6, 3, 3]}}
MINISTRAL3_ROPE = YARN | {"factor": 16.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.4}
MINISTRAL3 = LLAMA | {"head_dim": 20, "rope_parameters": MINISTRAL3_ROPE | {"mscale": 1.0, "mscale_all_dim": 0.5}}
HYBRID = LLAMA | {"vocab_size": VOCAB, "num_hidden_layers": 3, "head_dim": 24, "linear_conv_kernel_dim": 3}
HYBRID |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 19, "linear_value_head_dim": 20}
HYBRID_ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
QWEN35 = HYBRID | {"rope_parameters": HYBRID_ROPE | {"mrope_section": [2, 2, 2], "mrope_interleaved": True}}
SHARED_EXPERT = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
SHARED_EXPERT |= {"shared_expert_intermediate_size": 52}
GEMMA4 = LLAMA | {"vocab_size": VOCAB, "head_dim": 20, "global_head_dim": 40, "sliding_window": 21}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LFM2 = LLAMA | {"vocab_size": VOCAB, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
NEOX = {key: value for key, value in LLAMA.items() if key != "num_key_value_heads"} | {"num_attention_heads": 3}
GPT = {"n_embd": 72, "n_head": 4, "n_layer": 2, "n_positions": 256}
TINY = {
    "gpt2": ("gpt2", GPT),
    "gpt2-unusual": (
        "gpt2",
        GPT | {"activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
    ),
    "llama2": ("llama", LLAMA | {"num_key_value_heads": 6}),
    "llama3": ("llama", LLAMA | {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "head_dim": 64}),
    "llama-multi-query": (
        "llama",
        LLAMA
        | {"num_attention_heads": 18, "num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}
        | {"hidden_act": "relu", "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    ),
    "mistral": ("mistral", LLAMA | {"sliding_window": 21}),
    "qwen2": ("qwen2", LLAMA | {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen3": ("qwen3", LLAMA | {"head_dim": 80}),
    "bigcode": ("gpt_bigcode", GPT),
    "mixtral": ("mixtral", LLAMA | {"num_local_experts": 5, "num_experts_per_tok": 2}),
    "qwen3-moe": (
        "qwen3_moe",
        LLAMA | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "mlp_only_layers": [0]},
    ),
    "qwen2-moe": (
        "qwen2_moe",
        LLAMA
        | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
        | {"shared_expert_intermediate_size": 52, "use_sliding_window": True, "sliding_window": 21},
    ),
    "qwen3-yarn": ("qwen3", LLAMA | {"head_dim": 24, "rope_parameters": YARN}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3-vision": ("gemma3", {"text_config": GEMMA3 | {"vocab_size": VOCAB}, "vision_config": SIGLIP}),
    "phi3": ("phi3", LLAMA | {"sliding_window": 21, "original_max_position_embeddings": 256}),
    "phi4-mini": (
        "phi3",
        LLAMA
        | {"max_position_embeddings": 1024, "original_max_position_embeddings": 256}
        | {"rope_parameters": LONGROPE, "tie_word_embeddings": True},
    ),
    "neox": ("gpt_neox", NEOX),
    "neox-serial": ("gpt_neox", NEOX | {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0}),
    "granite": (
        "granite",
        LLAMA
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 1.5}
        | {"attention_bias": True, "mlp_bias": True},
    ),
    "smollm3": ("smollm3", LLAMA | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 21}),
    "olmo2": ("olmo2", LLAMA | {"attention_bias": True}),
    "olmo3": ("olmo3", LLAMA | MIXED_LAYERS | {"rope_scaling": YARN}),
    "ministral": ("ministral", LLAMA | MIXED_LAYERS | {"head_dim": 16}),
    "gpt-oss": (
        "gpt_oss",
        LLAMA
        | {"head_dim": 20, "sliding_window": 21, "num_local_experts": 5, "num_experts_per_tok": 2}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
    "ministral3": ("ministral3", MINISTRAL3),
    "mistral3-vision": (
        "mistral3",
        {"text_config": MINISTRAL3 | {"model_type": "ministral3", "vocab_size": VOCAB, "sliding_window": 21}}
        | {"vision_config": PIXTRAL, "tie_word_embeddings": False},
    ),
    "qwen3-vl": ("qwen3_vl", {"text_config": QWEN_VL, "vision_config": QWEN_VISION, "tie_word_embeddings": True}),
    "qwen3-vl-moe": (
        "qwen3_vl_moe",
        {"text_config": QWEN_VL | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}}
        | {"vision_config": QWEN_VISION},
    ),
    "qwen3.5": ("qwen3_5_text", QWEN35 | {"attention_bias": True}),
    "qwen3.5-moe-vision": (
        "qwen3_5_moe",
        {"text_config": QWEN35 | SHARED_EXPERT | {"linear_conv_kernel_dim": 4}, "vision_config": QWEN_VISION},
    ),
    "qwen3-next": ("qwen3_next", HYBRID | SHARED_EXPERT | {"rope_parameters": HYBRID_ROPE, "mlp_only_layers": [1]}),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": 2 * MIXED_LAYERS["layer_types"], "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCAB}
        | {"final_logit_softcapping": 3.0},
    ),
    "gemma4-moe-vision": (
        "gemma4",
        {"text_config": GEMMA4 | MIXED_LAYERS | GEMMA4_MOE | KEYS_AS_VALUES | {"hidden_size_per_layer_input": 0}},
    ),
    "gemma4-unified": ("gemma4_unified", {"text_config": GEMMA4 | KEYS_AS_VALUES | {"attention_bias": True}}),
    "lfm2": ("lfm2", LFM2 | {"conv_bias": True, "block_multiple_of": 10, "block_ffn_dim_multiplier": 1.3}),
    "lfm2-moe": (
        "lfm2_moe",
        LFM2
        | {"num_dense_layers": 1, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
        | {"routed_scaling_factor": 1.5, "conv_L_cache": 4},
    ),
    "cohere": ("cohere", LLAMA),
    "cohere-qk-norm": (
        "cohere",
        LLAMA
        | {"use_qk_norm": True, "logit_scale": 0.7, "attention_bias": True, "layer_norm_eps": 1e-2}
        | {"tie_word_embeddings": False, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    ),
}
ZERO_CENTERED = ("gemma2", "gemma3", "qwen3_5", "qwen3_next")  # their norms add 1 to each scale
BERT = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 4}
T5 = {"d_model": 72, "d_ff": 100, "d_kv": 20, "num_heads": 3, "num_layers": 2, "decoder_start_token_id": 0}
ENCODERS = {
    "bert": ("bert", BERT, "AutoModel"),
    "cross-encoder": ("bert", BERT | {"num_labels": 1}, "AutoModelForSequenceClassification"),
    "t5": ("t5", T5 | {"relative_attention_max_distance": 40}, "AutoModelForSeq2SeqLM"),
    "t5-gated": ("t5", T5 | {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 1}, "AutoModelForSeq2SeqLM"),
}


def kind_of(model_type):
    return "AutoModelForImageTextToText" if model_type in WRAPPERS else "AutoModelForCausalLM"


@cache
def scratch():
    return tempfile.TemporaryDirectory(prefix="redpoll-tests-")


@cache
def tiny(name, dtype=torch.float32):
    """The folder of a random checkpoint, saved in shards."""
    model_type, settings, kind = ENCODERS.get(name) or (*TINY[name], kind_of(TINY[name][0]))
    tokens = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2}
    if model_type in ("phi3", "smollm3"):  # their own lies outside this vocabulary
        tokens["pad_token_id"] = None
    config = transformers.AutoConfig.for_model(model_type, **tokens | copy.deepcopy(settings))
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config)
    for key, parameter in model.named_parameters():  # the default zeros and ones would hide a dropped tensor
        is_scale = (parameter.ndim == 1 or "_norm" in key) and key.endswith("weight")
        adds_one = model_type.startswith(ZERO_CENTERED) and "linear_attn" not in key
        is_scale = is_scale or key.endswith("scale")
        parameter.data.normal_(1.0 if is_scale and not adds_one else 0.0, 0.15)
        if key.endswith("A_log"):  # so that some heads remember for dozens of tokens
            parameter.data -= torch.linspace(0, 4, len(parameter))
        if key.endswith(("sinks", "gate_up_proj_bias")):  # so that a sink counts, and some activations are clamped
            parameter.data *= 20
    for key, buffer in model.named_buffers():
        if key.endswith(("layer_scalar", "expert_bias")):
            buffer += 0.15 * torch.randn_like(buffer)
    folder = Path(scratch().name) / f"{name}-{dtype}"
    model.to(dtype).save_pretrained(folder, max_shard_size="200KB")
    return folder


def edited(folder, tmp_path, drop=(), **changes):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | changes
    (tmp_path / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in drop}))
    return tmp_path


def oracle(name, kind=None):
    kind = kind or kind_of(transformers.AutoConfig.from_pretrained(name).model_type)
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()
    if getattr(model.config, "attn_logit_softcapping", None):  # the default implementation leaves the cap out
        model.set_attn_implementation("eager")
    return model


@torch.no_grad()
def oracle_logprobs(model, tokens):
    """Of each token after the first."""
    ids = torch.tensor(tokens)
    chunks = zip(model(ids[None]).logits[0, :-1].split(512), ids[1:, None].split(512), strict=True)
    return torch.cat([logits.float().log_softmax(1).gather(1, targets)[:, 0] for logits, targets in chunks]).numpy()


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=count)
