"""For each of GGUF's architectures: the config.json that its keys stand for, and how its tensors are stored.

What a file does not record, such as the activation, is what llama.cpp assumes for that architecture.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...errors import StartupError
from . import tensor_names
from .decoder_configs import RMS_EPSILON, decoder, dense, qwen_moe, rms_decoder, shared_expert, with_sliding_rope
from .gemma_configs import gemma2, gemma3, gemma4
from .hybrid_configs import lfm2, lfm2_moe, qwen3_next, qwen35, qwen35_moe
from .metadata import shown
from .rope import TRAINED_CONTEXT, TRUNCATES, TYPE, read_theta, trained_context
from .settings import Config, Settings

LAYER_NORM_EPSILON = "attention.layer_norm_epsilon"
ROPE_PATTERN = "attention.rope_pattern"
POOLING_MODES = (
    "mean",
    "mean",
    "cls",
)  # by `pooling_type`. Its 0 is none, for which sentence-transformers takes the mean


class Family(NamedTuple):
    read_config: Callable[[Settings], Config]
    names: tensor_names.Names = tensor_names.DECODER
    interleaves_heads: bool = False  # the converter moved each pair of RoPE's channels together, in queries and keys
    adds_one_to_norms: bool = False
    overflows_float16: bool = False


def llama(settings: Settings) -> Config:
    """Mistral and Mixtral are stored as Llama too."""
    window = settings.window()
    if not settings.has_tensor("ffn_gate_inp.weight"):
        return dense(settings, "mistral" if window else "llama") | {"sliding_window": window}
    sizes = {"intermediate_size": settings.size("feed_forward_length"), "sliding_window": window}
    return rms_decoder(settings, "mixtral") | settings.experts() | sizes


def mistral3(settings: Settings) -> Config:
    keys = settings.keys
    config = dense(settings, "ministral3")
    config["rope_parameters"] |= {
        "mscale": 1.0,
        "mscale_all_dim": keys.number("rope.scaling.yarn_log_multiplier", 0),
        "llama_4_scaling_beta": keys.number("attention.temperature_scale", 0),
        TRAINED_CONTEXT: trained_context(settings),
    }
    return config


def granite(settings: Settings) -> Config:
    keys = settings.keys
    if not keys.flag("rope.scaling.finetuned", True):  # in this family it turns RoPE off
        raise keys.unsupported("rope.scaling.finetuned")
    return dense(settings, "granite") | {
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
        "attention_multiplier": keys.number("attention.scale", 0) or settings.head_size() ** -0.5,
        "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
        "logits_scaling": keys.number("logit_scale", 0) or 1.0,
    }


def qwen2_moe(settings: Settings) -> Config:
    config = qwen_moe(settings, "qwen2_moe", renormalizes=False) | shared_expert(settings)
    return config | {"qkv_bias": settings.has_tensor("attn_q.bias")}


def smollm3(settings: Settings) -> Config:
    """Older files do not say which layers have RoPE. All but each fourth do, which is the family's default."""
    config = dense(settings, "smollm3")
    if ROPE_PATTERN in settings.keys:
        config["no_rope_layers"] = settings.keys.array(ROPE_PATTERN, settings.num_layers()).astype(int).tolist()
    return config


def gpt_oss(settings: Settings) -> Config:
    config = rms_decoder(settings, "gpt_oss") | settings.experts() | settings.sliding_layers(default_period=2)
    # Older files do not say. The original does not round, though llama.cpp does.
    config["rope_parameters"]["truncate"] = settings.keys.flag(TRUNCATES, False)
    return config | {"intermediate_size": settings.inner_width("blk.0.ffn_down_exps.weight")}


def olmo2(settings: Settings) -> Config:
    """OLMo 3 is stored as OLMo 2 with a window."""
    config = dense(settings, "olmo3" if settings.window() else "olmo2") | settings.sliding_layers(default_period=4)
    if not settings.window():
        return config
    sliding_theta = read_theta(settings, "rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return with_sliding_rope(config, sliding_theta)


def phi3(settings: Settings) -> Config:
    config = dense(settings, "phi3", may_be_partial=True)
    rope = config["rope_parameters"]
    if rope["rope_type"] == "yarn":  # the family would take it for LongRoPE's old name
        raise settings.keys.unsupported(TYPE)
    return config | {"sliding_window": settings.window(), TRAINED_CONTEXT: rope.get(TRAINED_CONTEXT)}


def command_r(settings: Settings) -> Config:
    return decoder(settings, "cohere") | {
        "intermediate_size": settings.inner_width(),
        "layer_norm_eps": settings.keys.number(LAYER_NORM_EPSILON),
        "logit_scale": settings.keys.number("logit_scale", 0) or 1.0,
        "use_qk_norm": settings.has_tensor("attn_q_norm.weight"),
    }


def gpt_neox(settings: Settings) -> Config:
    settings.check_heads_fill_width()
    return decoder(settings, "gpt_neox", may_be_partial=True) | {
        "intermediate_size": settings.inner_width(),
        "layer_norm_eps": settings.keys.number(LAYER_NORM_EPSILON),
        "use_parallel_residual": settings.keys.flag("use_parallel_residual", True),
        "rotary_pct": 1.0,  # unless the RoPE's own parameters say otherwise
    }


def gpt2(settings: Settings) -> Config:
    """StarCoder differs only in its one key-value head, which the file records."""
    settings.check_heads_fill_width()
    return settings.shape() | {
        "model_type": "gpt2",
        "n_inner": settings.inner_width(),
        "layer_norm_epsilon": settings.keys.number(LAYER_NORM_EPSILON),
    }


def bert(settings: Settings) -> Config:
    keys = settings.keys
    if settings.has_tensor(("cls.weight", "cls.output.weight")):
        raise StartupError(f"{keys.path} is a reranker, and GGUF's converter drops BERT's pooler: serve the original")
    if keys.flag("attention.causal", False):
        raise keys.unsupported("attention.causal")
    pooling_type = keys.integer("pooling_type", 0, most=255)
    if pooling_type >= len(POOLING_MODES):
        raise keys.unsupported("pooling_type")
    settings.check_heads_fill_width()
    return settings.shape() | {
        "model_type": "bert",
        "intermediate_size": settings.inner_width(),
        "layer_norm_eps": keys.number(LAYER_NORM_EPSILON),
        "type_vocab_size": settings.tensor("token_types.weight").num_rows,
        "pooling_mode": POOLING_MODES[pooling_type],
        "normalizes": keys.flag("normalize_embeddings", True),  # only Ollama's files say, and llama.cpp's server does
    }


def t5(settings: Settings) -> Config:
    keys = settings.keys
    is_gated = settings.has_tensor("ffn_gate.weight")
    return settings.shape() | {
        "model_type": "t5",
        "d_ff": settings.inner_width("enc.blk.0.ffn_down.weight"),
        "num_decoder_layers": settings.num_layers("decoder_block_count", settings.num_layers()),
        "feed_forward_proj": "gated-gelu" if is_gated else "relu",
        "layer_norm_epsilon": keys.number(RMS_EPSILON, keys.number(LAYER_NORM_EPSILON, 1e-6)),
        "relative_attention_num_buckets": keys.integer("attention.relative_buckets_count", least=4, most=128),
        "decoder_start_token_id": keys.integer("decoder_start_token_id", 0, most=settings.vocab_size - 1),
        # The first T5 scales what goes into its tied head. Version 1.1, which is gated, has a head of its own.
        "scale_decoder_outputs": not (is_gated and "output.weight" in settings.tensors),
    }


GEMMA = Family(gemma2, tensor_names.POST_NORMED_DECODER, adds_one_to_norms=True, overflows_float16=True)
QWEN3 = Family(lambda settings: dense(settings, "qwen3"))
QWEN3_MOE = Family(lambda settings: qwen_moe(settings, "qwen3_moe", renormalizes=True))
QWEN35 = Family(qwen35, tensor_names.QWEN35, adds_one_to_norms=True)

# By `general.architecture`.
FAMILIES = {
    "bert": Family(bert, tensor_names.BERT),
    "command-r": Family(command_r),
    "gemma2": GEMMA,
    "gemma3": GEMMA._replace(read_config=gemma3),
    "gemma4": Family(gemma4, tensor_names.GEMMA4, overflows_float16=True),
    "gpt-oss": Family(gpt_oss, tensor_names.GPT_OSS, overflows_float16=True),
    "gpt2": Family(gpt2, tensor_names.GPT2),
    "gptneox": Family(gpt_neox, tensor_names.NEOX),
    "granite": Family(granite, interleaves_heads=True),
    "lfm2": Family(lfm2, tensor_names.LFM2),
    "lfm2moe": Family(lfm2_moe, tensor_names.LFM2),
    "llama": Family(llama, interleaves_heads=True),
    "mistral3": Family(mistral3, interleaves_heads=True),
    "olmo2": Family(olmo2, tensor_names.POST_NORMED_DECODER),
    "phi3": Family(phi3),
    "qwen2": Family(lambda settings: dense(settings, "qwen2")),
    "qwen2moe": Family(qwen2_moe),
    "qwen3": QWEN3,
    "qwen35": QWEN35,
    "qwen35moe": QWEN35._replace(read_config=qwen35_moe),
    "qwen3moe": QWEN3_MOE,
    "qwen3next": QWEN35._replace(read_config=qwen3_next),
    "qwen3vl": QWEN3,
    "qwen3vlmoe": QWEN3_MOE,
    "smollm3": Family(smollm3, interleaves_heads=True),
    "starcoder": Family(gpt2, tensor_names.GPT2),
    "t5": Family(t5, tensor_names.T5, overflows_float16=True),
}


def family_named(architecture: str, file: str) -> Family:
    if architecture not in FAMILIES:
        supported = ", ".join(FAMILIES)
        raise StartupError(
            f"the architecture '{shown(architecture)}' of {file} is not supported; these are: {supported}"
        )
    return FAMILIES[architecture]
