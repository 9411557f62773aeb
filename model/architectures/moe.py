"""Mixtral and Qwen3-MoE: Llama with a mixture of experts in place of the feed-forward layer."""

from typing import Any, NamedTuple

from ..checkpoint.reader import Checkpoint, Weight
from ..program.builder import Activation, Norm, Program, Value
from . import llama, with_aliases


class Family(NamedTuple):
    dense_family: str
    defaults: dict[str, Any]
    fixed: dict[str, Any]  # keys that transformers does not read in this family
    block: str
    matrices: tuple[str, str, str]  # an expert's gate, up and down


FAMILIES = {
    "mixtral": Family(
        dense_family="mistral",
        defaults={
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "rope_theta": 1e6,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
        },
        fixed={"norm_topk_prob": True, "moe_intermediate_size": None, "mlp_only_layers": [], "decoder_sparse_step": 1},
        block="block_sparse_moe",
        matrices=("w1", "w3", "w2"),
    ),
    "qwen3_moe": Family(
        dense_family="qwen3",
        defaults={
            "num_local_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "num_key_value_heads": 4,
            "head_dim": None,
        },
        fixed={"max_window_layers": 0},
        block="mlp",
        matrices=("gate_proj", "up_proj", "down_proj"),
    ),
}


def build(checkpoint: Checkpoint) -> Program:
    dense_family, defaults, fixed, block, (gate, up, down) = FAMILIES[checkpoint.config["model_type"]]
    given = with_aliases(checkpoint.config, {"num_experts": "num_local_experts"})
    config: dict[str, Any] = defaults | given | fixed | {"model_type": dense_family, "layer_types": None}
    checkpoint.config = config
    count, width = config["num_local_experts"], config["hidden_size"]
    inner = config["moe_intermediate_size"] or config["intermediate_size"]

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
