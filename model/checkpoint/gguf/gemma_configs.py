"""The config.json of Gemma 2, 3 and 4."""

from .decoder_configs import RMS_EPSILON, dense, with_sliding_rope
from .rope import read_proportional_rope, read_theta
from .settings import Config, Settings

# Gemma's 27B models scale their scores by the width over the heads. Only their depth tells them from the others.
GEMMA2_27B_LAYERS = 46
GEMMA3_27B_LAYERS = 62


def gemma(settings: Settings, model_type: str, layers_of_27b: int, final_cap: float) -> Config:
    config = dense(settings, model_type)
    is_27b = config["num_hidden_layers"] == layers_of_27b
    return config | {
        "query_pre_attn_scalar": config["hidden_size"] / config["num_attention_heads"]
        if is_27b
        else config["head_dim"],
        "final_logit_softcapping": settings.keys.number("final_logit_softcapping", final_cap) or None,
    }


def gemma2(settings: Settings) -> Config:
    config = gemma(settings, "gemma2", GEMMA2_27B_LAYERS, final_cap=30)
    config["attn_logit_softcapping"] = settings.keys.number("attn_logit_softcapping", 50) or None
    return config | settings.sliding_layers(default_period=2, default_window=4096)


def gemma3(settings: Settings) -> Config:
    config = gemma(settings, "gemma3_text", GEMMA3_27B_LAYERS, final_cap=0)
    sliding_theta = read_theta(settings, "rope.freq_base_swa")
    return with_sliding_rope(config, sliding_theta) | settings.sliding_layers(default_period=6)


def gemma4(settings: Settings) -> Config:
    keys = settings.keys
    num_layers = settings.num_layers()
    num_shared = keys.integer("attention.shared_kv_layers", 0, most=num_layers - 1)
    inner_width = settings.inner_width()
    config = settings.shape(num_kv_heads=1)  # each layer is given its own
    config |= gemma4_attention(settings, num_shared)
    config |= gemma4_layer_embeddings(settings)
    config |= gemma4_experts(settings)
    config |= {
        "model_type": "gemma4_text",
        "rms_norm_eps": keys.number(RMS_EPSILON),
        "rope_parameters": read_proportional_rope(settings),
        "intermediate_size": inner_width,
        "use_double_wide_mlp": settings.inner_width(f"blk.{num_layers - 1}.ffn_down.weight") == 2 * inner_width,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }
    return with_sliding_rope(config, read_theta(settings, "rope.freq_base_swa"))


def gemma4_attention(settings: Settings, num_shared: int) -> Config:
    config = settings.sliding_layers(default_period=6)
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    if slides[-1]:  # the family's last layer always sees everything
        raise settings.keys.unsupported("attention.sliding_window_pattern")
    sliding_size = sliding_head_size(settings)
    by_layer = {
        layer: {"head_dim": sliding_size if slides[layer] else settings.head_size(), "num_key_value_heads": count}
        for layer, count in enumerate(settings.kv_heads_by_layer(least=1))
    }
    return config | {
        "per_layer_config": by_layer,
        "num_kv_shared_layers": num_shared,
        "attention_k_eq_v": f"blk.{slides.index(False)}.attn_v.weight" not in settings.tensors,
        "attention_bias": settings.has_tensor("attn_q.bias"),
    }


def sliding_head_size(settings: Settings) -> int:
    size = settings.size("attention.key_length_swa")
    if size % 2:
        raise settings.keys.invalid("attention.key_length_swa", "even")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        if settings.size(key, size) != size:
            raise settings.keys.unsupported(key)
    return size


def gemma4_layer_embeddings(settings: Settings) -> Config:
    width = settings.keys.integer("embedding_length_per_layer_input", 0, most=settings.longest_side)
    num_entries = settings.tensor("per_layer_token_embd.weight").num_rows if width else 0
    return {"hidden_size_per_layer_input": width, "vocab_size_per_layer_input": num_entries}


def gemma4_experts(settings: Settings) -> Config:
    if not settings.has_tensor("ffn_gate_inp.weight"):
        return {}
    experts = settings.experts()
    return {
        "enable_moe_block": True,
        "num_experts": experts["num_experts"],
        "top_k_experts": experts["num_experts_per_tok"],
        "moe_intermediate_size": settings.inner_width("blk.0.ffn_down_exps.weight"),
    }
