"""The config.json of the families that have a recurrence or a convolution in place of attention in most layers."""

from .decoder_configs import RMS_EPSILON, dense, qwen_moe, shared_expert
from .rope import read_rope
from .settings import MAX_CONTEXT, Config, Settings

RECURRENT_LAYERS = "attention.recurrent_layers"
SIGMOID_GATING = 2  # as `expert_gating_func`
# The converter deals Qwen3.5's value heads out to the key heads in turn. To undo that would mean moving the inputs of
# a quantized matrix, so the op follows the file.
TILED = {"linear_value_heads_tiled": True}


def qwen35(settings: Settings) -> Config:
    return dense(settings, "qwen3_5_text", may_be_partial=True) | delta_rule_layers(settings) | TILED


def qwen35_moe(settings: Settings) -> Config:
    return qwen3_next(settings) | {"model_type": "qwen3_5_moe_text"} | TILED


def qwen3_next(settings: Settings) -> Config:
    config = qwen_moe(settings, "qwen3_next", renormalizes=True, may_be_partial=True)
    return config | shared_expert(settings) | delta_rule_layers(settings)


def delta_rule_layers(settings: Settings) -> Config:
    """Their sizes are under Mamba's keys, whose names say little here."""
    num_key_heads = settings.size("ssm.group_count")
    num_value_heads = settings.size("ssm.time_step_rank")
    value_width = settings.size("ssm.inner_size")
    if num_value_heads % num_key_heads:
        raise settings.keys.invalid("ssm.group_count", f"a factor of {num_value_heads}")
    if value_width % num_value_heads:
        raise settings.keys.invalid("ssm.inner_size", f"a multiple of {num_value_heads}")
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent_layers(settings)],
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
        "linear_num_key_heads": num_key_heads,
        "linear_num_value_heads": num_value_heads,
        "linear_key_head_dim": settings.size("ssm.state_size"),
        "linear_value_head_dim": value_width // num_value_heads,
        "partial_rotary_factor": 1.0,  # unless the RoPE's own parameters say otherwise
    }


def recurrent_layers(settings: Settings) -> list[bool]:
    """Older files give only a period, whose last layer has attention."""
    num_layers = settings.num_layers()
    period = settings.keys.integer("full_attention_interval", 4, least=1, most=MAX_CONTEXT)
    if RECURRENT_LAYERS in settings.keys:
        return settings.keys.array(RECURRENT_LAYERS, num_layers).astype(bool).tolist()
    return [(layer + 1) % period != 0 for layer in range(num_layers)]


def lfm2(settings: Settings) -> Config:
    return convolution_layers(settings) | {
        "model_type": "lfm2",
        "intermediate_size": settings.inner_width(),
        "block_auto_adjust_ff_dim": False,
    }


def lfm2_moe(settings: Settings) -> Config:
    keys = settings.keys
    if keys.integer("expert_gating_func", most=255) != SIGMOID_GATING:
        raise keys.unsupported("expert_gating_func")
    num_dense = keys.integer("leading_dense_block_count", 0, most=settings.num_layers() - 1)
    config = convolution_layers(settings) | settings.experts()
    return config | {
        "model_type": "lfm2_moe",
        "num_dense_layers": num_dense,
        "intermediate_size": settings.inner_width() if num_dense else None,
        "moe_intermediate_size": settings.inner_width(f"blk.{num_dense}.ffn_down_exps.weight"),
        "use_expert_bias": settings.has_tensor("exp_probs_b.bias"),
    }


def convolution_layers(settings: Settings) -> Config:
    """A layer with no key-value heads has a convolution."""
    kv_heads = settings.kv_heads_by_layer(least=0)
    if len(set(kv_heads) - {0}) > 1:
        raise settings.keys.unsupported("attention.head_count_kv")
    return settings.shape(num_kv_heads=max(kv_heads) or 1) | {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "conv_L_cache": settings.size("shortconv.l_cache"),
        "norm_eps": settings.keys.number(RMS_EPSILON),
        "rope_parameters": read_rope(settings),
    }
