"""Mixtral and Qwen3-MoE: Llama with a mixture of experts in place of the feed-forward layer."""

from typing import Any

from redpoll.model.architectures import llama
from redpoll.model.checkpoint import Checkpoint, Weight
from redpoll.model.program import Activation, Norm, Program, Value

# The dense family that each builds on, its defaults, its block's name, and an expert's gate, up and down matrices.
FAMILIES: dict[str, tuple[str, dict[str, Any], str, list[str]]] = {
    "mixtral": (
        "mistral",
        {"num_local_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
        | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "sliding_window": None},
        "block_sparse_moe",
        ["w1", "w3", "w2"],
    ),
    "qwen3_moe": (
        "qwen3",
        {"num_experts_per_tok": 8, "num_key_value_heads": 4, "head_dim": None, "max_window_layers": 0},
        "mlp",
        ["gate_proj", "up_proj", "down_proj"],
    ),
}


def build(checkpoint: Checkpoint) -> Program:
    dense_family, defaults, block, (gate, up, down) = FAMILIES[checkpoint.config["model_type"]]
    checkpoint.config = defaults | checkpoint.config | {"model_type": dense_family}
    config: dict[str, Any] = checkpoint.config
    count, width = config.get("num_experts") or config["num_local_experts"], config["hidden_size"]
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]

    def mixture(program: Program, x: Value, layer: int, norm: Norm, activation: Activation) -> Value | None:
        if layer in (config.get("mlp_only_layers") or []) or (layer + 1) % config.get("decoder_sparse_step", 1):
            return None
        at = f"model.layers.{layer}.{block}"
        experts = [f"{at}.experts.{index}" for index in range(count)]
        ups = [Weight.stack(*(checkpoint.matrix(f"{e}.{n}.weight", inner, width) for n in (gate, up))) for e in experts]
        downs = [checkpoint.matrix(f"{expert}.{down}.weight", width, inner) for expert in experts]
        normed = program.normalize(x, norm)
        scores = program.linear(normed, checkpoint.matrix(f"{at}.gate.weight", count, width))
        top_k, renormalized = config["num_experts_per_tok"], bool(config.get("norm_topk_prob"))
        return program.experts(normed, scores, ups, downs, top_k, renormalized, activation, residual=x)

    return llama.build(checkpoint, mixture)
