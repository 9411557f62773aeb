"""The parts of a config.json that the variations of Llama share."""

from .rope import read_rope
from .settings import Config, Settings

RMS_EPSILON = "attention.layer_norm_rms_epsilon"


def decoder(settings: Settings, model_type: str, may_be_partial: bool = False) -> Config:
    return settings.shape() | {
        "model_type": model_type,
        "rope_parameters": read_rope(settings, may_be_partial),
        "attention_bias": settings.has_tensor(("attn_q.bias", "attn_qkv.bias")),
        "mlp_bias": settings.has_tensor("ffn_up.bias"),
    }


def rms_decoder(settings: Settings, model_type: str, may_be_partial: bool = False) -> Config:
    return decoder(settings, model_type, may_be_partial) | {"rms_norm_eps": settings.keys.number(RMS_EPSILON)}


def dense(settings: Settings, model_type: str, may_be_partial: bool = False) -> Config:
    return rms_decoder(settings, model_type, may_be_partial) | {"intermediate_size": settings.inner_width()}


def qwen_moe(settings: Settings, model_type: str, renormalizes: bool, may_be_partial: bool = False) -> Config:
    return (
        rms_decoder(settings, model_type, may_be_partial)
        | settings.experts()
        | {
            "moe_intermediate_size": settings.inner_width("blk.0.ffn_down_exps.weight"),
            "norm_topk_prob": settings.keys.flag("expert_weights_norm", renormalizes),
        }
    )


def with_sliding_rope(config: Config, theta: float) -> Config:
    """The file's scaling is only for the layers that see everything."""
    by_kind = {"full_attention": config["rope_parameters"], "sliding_attention": {"rope_theta": theta}}
    return config | {"rope_parameters": by_kind}


def shared_expert(settings: Settings) -> Config:
    return {"shared_expert_intermediate_size": settings.inner_width("blk.0.ffn_down_shexp.weight")}
