"""GPT-2, with optional grouped-query attention."""

from typing import Any

import torch

from ..checkpoint.reader import Checkpoint, Weight
from ..errors import StartupError
from ..program.builder import Activation, Norm, Program
from . import with_aliases

DEFAULTS: dict[str, Any] = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
}
ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def build(checkpoint: Checkpoint, transposed: bool = True) -> Program:
    config = DEFAULTS | with_aliases(checkpoint.config, ALIASES)
    if config.get("add_cross_attention"):
        raise StartupError("GPT-2 with add_cross_attention is not supported")
    width, num_heads, vocab_size = config["n_embd"], config["n_head"], config["vocab_size"]
    head_size, inner = width // num_heads, config.get("n_inner") or 4 * width
    num_kv_heads = config.get("num_key_value_heads") or num_heads
    activation = Activation.named(config["activation_function"])
    root = "transformer." if checkpoint.has("transformer.wpe.weight") else ""

    def norm(name: str) -> Norm:
        scale, shift = (checkpoint.vector(f"{root}{name}.{part}", width) for part in ("weight", "bias"))
        return Norm(scale, shift, config["layer_norm_epsilon"])

    def dense(name: str, outputs: int, inputs: int) -> tuple[Weight, torch.Tensor]:
        weight = checkpoint.matrix(f"{root}{name}.weight", outputs, inputs, transposed)
        return weight, checkpoint.vector(f"{root}{name}.bias", outputs)

    program = Program(num_heads, num_kv_heads, head_size, config["n_positions"])
    tokens, head = checkpoint.table_and_head(f"{root}wte.weight", vocab_size, width, config["tie_word_embeddings"])
    x = program.embed(tokens, checkpoint.matrix(f"{root}wpe.weight", config["n_positions"], width))
    for layer in range(config["n_layer"]):
        at = f"h.{layer}"
        scale = head_size**-0.5 if config["scale_attn_weights"] else 1.0
        if config.get("scale_attn_by_inverse_layer_idx"):
            scale /= layer + 1
        qkv_width = width + 2 * num_kv_heads * head_size
        qkv = program.linear(x, *dense(f"{at}.attn.c_attn", qkv_width, width), norm=norm(f"{at}.ln_1"))
        x = program.linear(program.attention(qkv, scale), *dense(f"{at}.attn.c_proj", width, width), residual=x)
        up = program.linear(x, *dense(f"{at}.mlp.c_fc", inner, width), norm=norm(f"{at}.ln_2"), activation=activation)
        x = program.linear(up, *dense(f"{at}.mlp.c_proj", width, inner), residual=x)
    program.head(x, head, norm("ln_f"))
    return program
