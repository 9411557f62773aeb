"""LFM2: most layers have a short, gated convolution in place of attention."""

from dataclasses import replace

import torch

from ..arithmetic import round_up
from ..errors import StartupError
from ..program.builder import Rows
from ..program.ops import Activation, AttentionSpec, Norm
from .shared.decoder import Decoder, Layer

MATRIX_NAMES = ("w1", "w3", "w2")


class Lfm2(Decoder):
    defaults = Decoder.defaults | {
        "vocab_size": 65536,
        "max_position_embeddings": 128000,
        "num_key_value_heads": 8,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "full_attn_idxs": None,
        "layer_types": None,
    }
    aliases = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}
    final_norm_name = "model.embedding_norm"

    def layer(self, x: Rows, layer: Layer) -> Rows:
        mix = self.short_convolution if self.is_convolution(layer) else self.attention
        x = x + mix(self.norm(x, f"{layer.name}.operator_norm"), layer)
        return x + self.feed_forward(self.norm(x, f"{layer.name}.ffn_norm"), layer)

    def short_convolution(self, x: Rows, layer: Layer) -> Rows:
        name = f"{layer.name}.conv"
        bias = self.config["conv_bias"]
        input_gate, output_gate, x = self.dense(x, f"{name}.in_proj", 3 * self.width, bias).split(*3 * [self.width])
        convolved = self.convolution(input_gate * x, f"{name}.conv", self.config["conv_L_cache"], bias)
        return self.dense(output_gate * convolved, f"{name}.out_proj", self.width, bias)

    def attention(self, x: Rows, layer: Layer) -> Rows:
        spec = self.attention_spec(layer)
        queries, keys, values = self.project_qkv(x, layer, spec)
        mixed = self.program.attention(queries, keys, values, spec)
        return self.dense(mixed, f"{layer.name}.self_attn.out_proj", self.width)

    def feed_forward(self, x: Rows, layer: Layer) -> Rows:
        return self.gated_mlp(x, f"{layer.name}.feed_forward", self.inner_width(), MATRIX_NAMES)

    def read_norm(self, name: str, *shape: int) -> Norm:
        return self.rms_norm(name, *shape, epsilon=self.config["norm_eps"])

    def activation(self) -> Activation:
        return Activation.SILU

    def inner_width(self) -> int:
        width = self.config["intermediate_size"]
        if not self.option("block_auto_adjust_ff_dim"):
            return width
        width = int(2 * width / 3)
        multiplier = self.config["block_ffn_dim_multiplier"]
        return width if multiplier is None else round_up(int(multiplier * width), self.config["block_multiple_of"])

    def attention_spec(self, layer: Layer) -> AttentionSpec:
        spec = super().attention_spec(layer)
        return replace(
            spec,
            query_norm=self.read_norm(f"{layer.name}.self_attn.q_layernorm", spec.head_size),
            key_norm=self.read_norm(f"{layer.name}.self_attn.k_layernorm", spec.head_size),
        )

    def is_convolution(self, layer: Layer) -> bool:
        if self.config["layer_types"]:
            kind = self.config["layer_types"][layer.number]
            if kind not in ("conv", "full_attention"):
                raise StartupError(f"{kind!r} in layer_types is not supported")
            return kind == "conv"
        with_attention = self.config["full_attn_idxs"]
        return with_attention is not None and layer.number not in with_attention


class Lfm2Moe(Lfm2):
    defaults = {key: value for key, value in Lfm2.defaults.items() if not key.startswith("block_")} | {
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1792,
        "use_expert_bias": True,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }
    aliases = {"tie_embedding": "tie_word_embeddings"}

    def feed_forward(self, x: Rows, layer: Layer) -> Rows:
        if layer.number < self.config["num_dense_layers"]:
            return super().feed_forward(x, layer)
        name = f"{layer.name}.feed_forward"
        count = self.config["num_experts"]
        has_bias = self.config["use_expert_bias"]
        ups, downs = self.expert_matrices(f"{name}.experts", count, self.config["moe_intermediate_size"], MATRIX_NAMES)
        return x.experts(
            self.dense(x, f"{name}.gate", count),
            ups,
            downs,
            top_k=self.config["num_experts_per_tok"],
            renormalized=bool(self.config["norm_topk_prob"]),
            activation=self.activation(),
            choice_biases=self.checkpoint.tensor(f"{name}.expert_bias", count) if has_bias else torch.zeros(count),
            expert_scales=torch.full((count,), float(self.config["routed_scaling_factor"])),
        )
