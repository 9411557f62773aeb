"""T5 and Flan-T5. The prompt is the encoder's input, and its cache slots hold the decoder's cross keys and values."""

import math
from typing import Any

import torch

from ..checkpoint.folder import read_json
from ..checkpoint.reader import Checkpoint, Weight
from ..program.builder import Activation, Norm, Program, Value
from . import with_aliases

MAX_POSITIONS = 2048  # T5's positions are relative and have no limit; this is the longest that Flan-T5 was tuned on
DEFAULTS: dict[str, Any] = {
    "feed_forward_proj": "relu",
    "layer_norm_epsilon": 1e-6,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "tie_word_embeddings": True,
}
ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
    "head_dim": "d_kv",
}


def build(checkpoint: Checkpoint) -> Program:
    config = DEFAULTS | with_aliases(checkpoint.config, ALIASES)
    width, inner, num_heads, vocab_size = config["d_model"], config["d_ff"], config["num_heads"], config["vocab_size"]
    heads_width, projection = num_heads * config["d_kv"], config["feed_forward_proj"]
    gated = config.get("is_gated_act", projection.startswith("gated-"))
    implied = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    activation = Activation.named(config.get("dense_act_fn", implied))
    program = Program(num_heads, num_heads, config["d_kv"], MAX_POSITIONS, overflows_float16=True)

    def norm(name: str, factor: float = 1) -> Norm:
        return Norm(checkpoint.vector(f"{name}layer_norm.weight", width) * factor, None, config["layer_norm_epsilon"])

    def project(at: str, outputs: int, names: list[str]) -> Weight:
        return Weight.stack(*(checkpoint.matrix(f"{at}.{name}.weight", outputs, width) for name in names))

    def add_mixed(x: Value, mixed: Value, at: str) -> Value:
        return program.linear(mixed, checkpoint.matrix(f"{at}.o.weight", width, heads_width), residual=x)

    def queries_of(x: Value, at: str, layer: int) -> Value:
        qkv = program.linear(x, project(f"{at}.SelfAttention", heads_width, ["q", "k", "v"]), norm=norm(f"{at}."))
        return program.store(qkv, layer)

    def feed_forward(x: Value, at: str) -> Value:
        weight = project(f"{at}.DenseReluDense", inner, ["wi_0", "wi_1"] if gated else ["wi"])
        up = program.linear(x, weight, norm=norm(f"{at}."), activation=activation, gated=gated)
        return program.linear(up, checkpoint.matrix(f"{at}.DenseReluDense.wo.weight", width, inner), residual=x)

    tokens, head = checkpoint.table_and_head("shared.weight", vocab_size, width, tied=True)
    x, bias = program.embed(tokens), position_bias(checkpoint, config, "encoder")
    for layer in range(config["num_layers"]):
        at = f"encoder.block.{layer}.layer"
        mixed = program.attend_to_input(queries_of(x, f"{at}.0", 0), 0, 1.0, bias)
        x = feed_forward(add_mixed(x, mixed, f"{at}.0.SelfAttention"), f"{at}.1")
    blocks = [
        f"decoder.block.{layer}.layer" for layer in range(config.get("num_decoder_layers") or config["num_layers"])
    ]
    for layer, at in enumerate(blocks):  # the queries go unused
        weight = project(f"{at}.1.EncDecAttention", heads_width, ["q", "k", "v"])
        program.store(program.linear(x, weight, norm=norm("encoder.final_")), layer)
    generation = config | read_json(checkpoint.folder / "generation_config.json")
    program.end_encoder("generate", start_token=generation.get("decoder_start_token_id") or 0)

    x, bias = program.embed(tokens), position_bias(checkpoint, config, "decoder")
    for layer, at in enumerate(blocks):
        x = add_mixed(
            x, program.attend(queries_of(x, f"{at}.0", layer), layer, 1.0, bias=bias), f"{at}.0.SelfAttention"
        )
        cross = f"{at}.1.EncDecAttention"
        queries = program.linear(x, project(cross, heads_width, ["q"]), norm=norm(f"{at}.1."))
        x = feed_forward(add_mixed(x, program.attend_to_input(queries, layer, 1.0), cross), f"{at}.2")
    is_scaled = config.get("scale_decoder_outputs", config["tie_word_embeddings"])
    program.head(x, head, norm("decoder.final_", width**-0.5 if is_scaled else 1))
    return program


def position_bias(checkpoint: Checkpoint, config: dict[str, Any], stack: str) -> torch.Tensor:
    """Near distances have a bucket each and far ones share logarithmically. An encoder has a half for each side."""
    count, farthest = config["relative_attention_num_buckets"], config["relative_attention_max_distance"]
    name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    table = checkpoint.matrix(name, count, config["num_heads"]).read().float()
    offset = torch.arange(-MAX_POSITIONS, MAX_POSITIONS)
    side, distance = (count // 2, offset.abs()) if stack == "encoder" else (count, (-offset).clamp(min=0))
    near = side // 2
    far = near + (torch.log(distance.clamp(min=1) / near) / math.log(farthest / near) * (side - near)).long()
    buckets = torch.where(distance < near, distance, far.clamp(max=side - 1)) + (offset > 0) * (count - side)
    return table[buckets].T.contiguous()
