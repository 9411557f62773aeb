"""The Llama family: Llama 2 and 3, SmolLM2, Mistral, Qwen2 and Qwen3."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..checkpoint.reader import Checkpoint, Weight
from ..errors import StartupError
from ..program.builder import Activation, Norm, Program, Value

# What a key that config.json leaves out stands for.
COMMON: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
QWEN = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": QWEN,
    "qwen3": QWEN | {"head_dim": 128},
}
# Keys of the other families, which transformers does not read in this one.
FIXED: dict[str, dict[str, Any]] = {
    "llama": {"use_sliding_window": False, "layer_types": None},
    "mistral": {"attention_bias": False, "mlp_bias": False, "use_sliding_window": True, "max_window_layers": 0},
    "qwen2": {"attention_bias": False, "mlp_bias": False},
    "qwen3": {"mlp_bias": False},
}

FeedForward = Callable[[Program, Value, int, Norm, Activation], Value | None]


def build(checkpoint: Checkpoint, feed_forward: FeedForward = lambda *_: None) -> Program:
    """`feed_forward` may write a layer's second half in its own way."""
    family = checkpoint.config["model_type"]
    config = COMMON | DEFAULTS[family] | checkpoint.config | FIXED[family]
    width, inner, vocab_size = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    num_heads = config["num_attention_heads"]
    num_kv_heads = config.get("num_key_value_heads") or num_heads
    head_size = config.get("head_dim") or width // num_heads
    query_width, kv_width = num_heads * head_size, num_kv_heads * head_size
    activation = Activation.named(config["hidden_act"])
    out_bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    qkv_bias = out_bias or family == "qwen2"

    def norm(name: str, size: int = width) -> Norm:
        return Norm(checkpoint.vector(f"{name}.weight", size), None, config["rms_norm_eps"])

    def dense(at: str, inputs: int, biased: bool, **outputs: int) -> tuple[Weight, torch.Tensor | None]:
        """Projections of one input, side by side."""
        sizes = {f"{at}.{name}_proj": size for name, size in outputs.items()}
        weight = Weight.stack(*(checkpoint.matrix(f"{name}.weight", size, inputs) for name, size in sizes.items()))
        if not biased:
            return weight, None
        return weight, torch.cat([checkpoint.vector(f"{name}.bias", size) for name, size in sizes.items()])

    frequencies = rope_frequencies(config, head_size)
    program = Program(num_heads, num_kv_heads, head_size, config["max_position_embeddings"], frequencies)
    tied = config["tie_word_embeddings"]
    tokens, head = checkpoint.table_and_head("model.embed_tokens.weight", vocab_size, width, tied)
    x = program.embed(tokens)
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        projection = dense(f"{at}.self_attn", width, qkv_bias, q=query_width, k=kv_width, v=kv_width)
        qkv = program.linear(x, *projection, norm=norm(f"{at}.input_layernorm"))
        head_norms = [norm(f"{at}.self_attn.{part}_norm", head_size) for part in "qk" if family == "qwen3"]
        mixed = program.attention(qkv, head_size**-0.5, sliding_window(config, layer), *head_norms)
        x = program.linear(mixed, *dense(f"{at}.self_attn", query_width, out_bias, o=width), residual=x)

        mlp_norm = norm(f"{at}.post_attention_layernorm")
        if replaced := feed_forward(program, x, layer, mlp_norm, activation):
            x = replaced
            continue
        projection = dense(f"{at}.mlp", width, mlp_bias, gate=inner, up=inner)
        up = program.linear(x, *projection, norm=mlp_norm, activation=activation, gated=True)
        x = program.linear(up, *dense(f"{at}.mlp", inner, mlp_bias, down=width), residual=x)
    program.head(x, head, norm("model.norm"))
    return program


def sliding_window(config: dict[str, Any], layer: int) -> int | None:
    usual = "sliding_attention" if layer >= config.get("max_window_layers", 0) else "full_attention"
    kind = config["layer_types"][layer] if config.get("layer_types") else usual
    if kind not in ("sliding_attention", "full_attention", "attention"):
        raise StartupError(f"{kind!r} in layer_types is not supported")
    return config["sliding_window"] if kind == "sliding_attention" and config.get("use_sliding_window") else None


def rope_frequencies(config: dict[str, Any], head_size: int) -> torch.Tensor:
    rope = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if any(isinstance(value, dict) for value in rope.values()):
        raise StartupError("rope_parameters for each kind of layer are not supported")
    if kind != "default" and rope.get("partial_rotary_factor", 1) != 1:  # these families' plain RoPE ignores it
        raise StartupError("partial_rotary_factor is not supported")
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
    match kind:
        case "default":
            return frequencies
        case "linear":
            return frequencies / rope["factor"]
        case "llama3":
            # Waves that turn often within the trained context are kept, slow ones stretched, the rest blended.
            key = "original_max_position_embeddings"
            trained = config.get(key) or rope.get(key) or config["max_position_embeddings"]
            turns = trained * frequencies / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            return torch.lerp(frequencies / rope["factor"], frequencies, ((turns - low) / (high - low)).clamp(0, 1))
        case other:
            raise StartupError(f"RoPE scaling of type {other!r} is not supported")
