"""Qwen3.5 and Qwen3-Next: the gated delta rule in most layers, and attention with a gate on its output in the rest."""

import torch

from ..checkpoint.reader import Checkpoint
from ..errors import StartupError
from ..program.builder import Rows
from ..program.ops import Activation, DeltaSpec
from ..program.weight import Weight
from .qwen_moe import QwenMoe
from .shared.decoder import Decoder, Layer


class Qwen35(Decoder):
    defaults = Decoder.defaults | {
        "vocab_size": 248320,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "attention_bias": False,
        "layer_types": None,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    has_head_norms = True
    has_zero_centered_norms = True
    has_partial_rope = True

    def attention(self, x: Rows, layer: Layer) -> Rows:
        if self.is_linear(layer):
            return self.linear_attention(x, f"{layer.name}.linear_attn")
        return self.gated_attention(x, layer)

    def gated_attention(self, x: Rows, layer: Layer) -> Rows:
        """In q_proj, each head's queries are followed by its gates."""
        name = f"{layer.name}.self_attn"
        spec = self.attention_spec(layer)
        has_bias = self.has_qkv_bias()
        order = gathered(spec.num_heads, spec.head_size, spec.head_size)
        widths = {"q_proj": len(order), "k_proj": spec.kv_width, "v_proj": spec.kv_width}
        for_queries, *others = (self.matrix(f"{name}.{part}", width, x.width) for part, width in widths.items())
        bias = None
        if has_bias:
            query_bias, *other_biases = (self.checkpoint.tensor(f"{name}.{part}.bias", widths[part]) for part in widths)
            bias = torch.cat([query_bias[order], *other_biases])

        projected = x.linear(Weight.stack(for_queries.outputs(order), *others), bias)
        queries, gates, keys, values = projected.split(spec.query_width, spec.query_width, spec.kv_width, spec.kv_width)
        mixed = self.program.attention(queries, keys, values, spec)
        return self.dense(mixed * gates.activate(Activation.SIGMOID), f"{name}.o_proj", self.width, bias=has_bias)

    def linear_attention(self, x: Rows, name: str) -> Rows:
        spec = self.delta_spec(name)
        qkv, gates = self.project_qkvz(x, name, spec)
        # A product of their own, because quantized files often keep these few outputs in floats.
        strengths, intervals = self.project_ba(x, name, spec)
        num_taps = self.config["linear_conv_kernel_dim"]
        convolved = self.convolution(qkv, f"{name}.conv1d", num_taps, activation=self.activation())
        queries, keys, values = convolved.split(spec.key_width, spec.key_width, spec.value_width)
        recalled = self.program.delta_rule(queries, keys, values, gates, strengths, intervals, spec)
        return self.dense(recalled, f"{name}.out_proj", self.width)

    def project_qkvz(self, x: Rows, name: str, spec: DeltaSpec) -> list[Rows]:
        qkv_width = 2 * spec.key_width + spec.value_width
        if not self.checkpoint.has(f"{name}.in_proj_qkvz.weight"):
            return self.dense_parts(x, {f"{name}.in_proj_qkv": qkv_width, f"{name}.in_proj_z": spec.value_width})
        # Qwen3-Next keeps all that belongs to a key head together.
        values_each = spec.value_width // spec.num_key_heads
        order = gathered(spec.num_key_heads, spec.key_size, spec.key_size, values_each, values_each)
        weight = self.matrix(f"{name}.in_proj_qkvz", len(order), x.width).outputs(order)
        return x.linear(weight).split(qkv_width, spec.value_width)

    def project_ba(self, x: Rows, name: str, spec: DeltaSpec) -> list[Rows]:
        count = spec.num_value_heads
        if not self.checkpoint.has(f"{name}.in_proj_ba.weight"):
            return self.dense_parts(x, {f"{name}.in_proj_b": count, f"{name}.in_proj_a": count})
        heads_each = count // spec.num_key_heads
        order = gathered(spec.num_key_heads, heads_each, heads_each)
        return x.linear(self.matrix(f"{name}.in_proj_ba", len(order), x.width).outputs(order)).split(count, count)

    def delta_spec(self, name: str) -> DeltaSpec:
        num_value_heads = self.config["linear_num_value_heads"]
        value_size = self.config["linear_value_head_dim"]
        return DeltaSpec(
            num_key_heads=self.config["linear_num_key_heads"],
            num_value_heads=num_value_heads,
            key_size=self.config["linear_key_head_dim"],
            value_size=value_size,
            decay_rates=self.checkpoint.tensor(f"{name}.A_log", num_value_heads).exp(),
            interval_biases=self.checkpoint.tensor(f"{name}.dt_bias", num_value_heads),
            norm=self.rms_norm(f"{name}.norm", value_size, epsilon=self.config["rms_norm_eps"]),  # not zero-centered
            is_tiled=bool(self.config.get("linear_value_heads_tiled")),  # as in a GGUF file
        )

    def is_linear(self, layer: Layer) -> bool:
        if not self.config["layer_types"]:
            return (layer.number + 1) % self.config["full_attention_interval"] != 0
        kind = self.config["layer_types"][layer.number]
        if kind not in ("linear_attention", "full_attention"):
            raise StartupError(f"{kind!r} in layer_types is not supported")
        return kind == "linear_attention"


class Qwen3Next(Qwen35, QwenMoe):
    defaults = Qwen35.defaults | {
        "vocab_size": 151936,
        "num_key_value_heads": 2,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    }

    def experts(self, x: Rows, name: str) -> Rows:
        shared = self.shared_expert(x, name)
        return super().experts(x, name) + shared


class Qwen35Moe(Qwen3Next):
    defaults = Qwen3Next.defaults | {"vocab_size": 248320, "num_experts": 256, "num_experts_per_tok": 8}

    def __init__(self, checkpoint: Checkpoint, max_context: int | None = None) -> None:
        super().__init__(checkpoint, max_context)
        # This family has no such settings: every layer has experts, whose weights sum to one.
        self.config |= {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None}


def gathered(count: int, *widths: int) -> list[int]:
    """For `count` groups of outputs that each have parts of these widths: an order that brings like parts together."""
    parts = torch.arange(count * sum(widths)).view(count, -1).split(list(widths), dim=1)
    return torch.cat([part.flatten() for part in parts]).tolist()
