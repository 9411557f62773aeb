"""Real models by name, tiny random ones in every family, and transformers as their oracle."""

import json
import random
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers

SMOL, GPT2, DISTIL = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "distilbert/distilgpt2"
EMBED, RERANK = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
FLAN = "google/flan-t5-small"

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
}
BERT = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 4}
T5 = {"d_model": 72, "d_ff": 100, "d_kv": 20, "num_heads": 3, "num_layers": 2, "decoder_start_token_id": 0}
ENCODERS = {
    "bert": ("bert", BERT, "AutoModel"),
    "cross-encoder": ("bert", BERT | {"num_labels": 1}, "AutoModelForSequenceClassification"),
    "t5": ("t5", T5 | {"relative_attention_max_distance": 40}, "AutoModelForSeq2SeqLM"),
    "t5-gated": ("t5", T5 | {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 1}, "AutoModelForSeq2SeqLM"),
}


@cache
def scratch():
    return tempfile.TemporaryDirectory(prefix="redpoll-tests-")


@cache
def tiny(name, dtype=torch.float32):
    """The folder of a random checkpoint, saved in shards."""
    model_type, settings, kind = ENCODERS.get(name) or (*TINY[name], "AutoModelForCausalLM")
    config = transformers.AutoConfig.for_model(model_type, vocab_size=VOCAB, bos_token_id=1, eos_token_id=2, **settings)
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config)
    for key, parameter in model.named_parameters():  # the default zeros and ones would hide a dropped tensor
        is_scale = parameter.ndim == 1 and key.endswith("weight")
        parameter.data.normal_(1.0 if is_scale else 0.0, 0.15)
    folder = Path(scratch().name) / f"{name}-{dtype}"
    model.to(dtype).save_pretrained(folder, max_shard_size="200KB")
    return folder


def edited(folder, tmp_path, drop=(), **changes):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | changes
    (tmp_path / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in drop}))
    return tmp_path


def oracle(name, kind="AutoModelForCausalLM"):
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()


@torch.no_grad()
def oracle_logprobs(model, tokens):
    """Of each token after the first."""
    ids = torch.tensor(tokens)
    chunks = zip(model(ids[None]).logits[0, :-1].split(512), ids[1:, None].split(512), strict=True)
    return torch.cat([logits.float().log_softmax(1).gather(1, targets)[:, 0] for logits, targets in chunks]).numpy()


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=count)
