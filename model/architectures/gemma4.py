"""Gemma 4: larger heads in its full layers, late layers that share keys and values, and embeddings for each layer.

In the models with experts, those work beside the usual feed-forward layer.
"""

from dataclasses import replace

import torch

from ..checkpoint.reader import Checkpoint
from ..errors import StartupError
from ..program.builder import Rows
from ..program.ops import Activation, AttentionSpec, Norm
from .shared.architecture import Config, activation_named
from .shared.decoder import Decoder, Layer, soft_cap

SLIDING_PATTERN = 6
DEFAULT_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


class Gemma4Unified(Decoder):
    """The family without its embeddings for each layer and its experts."""

    defaults = {
        "vocab_size": 262144,
        "max_position_embeddings": 262144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "num_global_key_value_heads": None,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "attention_k_eq_v": False,
        "sliding_window": 1024,
        "layer_types": None,
        "final_logit_softcapping": None,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
    }
    overflows_float16 = True

    def __init__(self, checkpoint: Checkpoint, max_context: int | None = None) -> None:
        super().__init__(checkpoint, max_context)
        if self.config.get("use_bidirectional_attention") not in (None, False, "vision"):
            raise StartupError("use_bidirectional_attention in config.json is supported only for vision")
        self.latest_caches: dict[bool, int] = {}  # layers of the cache, by whether they slide

    def embed(self) -> Rows:
        return super().embed() * self.width**0.5

    def layer(self, x: Rows, layer: Layer) -> Rows:
        return self.blocks(x, layer) * self.checkpoint.tensor(f"{layer.name}.layer_scalar", 1).item()

    def blocks(self, x: Rows, layer: Layer) -> Rows:
        attended = self.attention(self.norm(x, f"{layer.name}.input_layernorm"), layer)
        x = x + self.norm(attended, f"{layer.name}.post_attention_layernorm")
        return x + self.norm(self.feed_forward(x, layer), f"{layer.name}.post_feedforward_layernorm")

    def attention(self, x: Rows, layer: Layer) -> Rows:
        slides = self.is_sliding(layer)
        if not self.shares_cache(layer):
            self.latest_caches[slides] = self.program.num_cache_layers
            return super().attention(x, layer)
        if slides not in self.latest_caches:
            raise StartupError("num_kv_shared_layers in config.json leaves a kind of layer with no keys to share")
        spec = self.attention_spec(layer)
        bias = self.has_qkv_bias()
        queries = self.dense(x, f"{layer.name}.self_attn.q_proj", spec.query_width, bias)
        mixed = self.program.shared_attention(queries, spec, self.latest_caches[slides])
        return self.dense(mixed, f"{layer.name}.self_attn.o_proj", self.width, bias)

    def project_qkv(self, x: Rows, layer: Layer, spec: AttentionSpec) -> list[Rows]:
        if self.is_sliding(layer) or not self.config["attention_k_eq_v"]:
            return super().project_qkv(x, layer, spec)
        widths = {f"{layer.name}.self_attn.q_proj": spec.query_width, f"{layer.name}.self_attn.k_proj": spec.kv_width}
        queries, keys = self.dense_parts(x, widths, self.has_qkv_bias())
        return [queries, keys, keys]

    def feed_forward(self, x: Rows, layer: Layer) -> Rows:
        """Of an x that is not normed yet."""
        is_double = self.config["use_double_wide_mlp"] and self.shares_cache(layer)
        inner_width = self.config["intermediate_size"] * (2 if is_double else 1)
        return self.gated_mlp(self.norm(x, f"{layer.name}.pre_feedforward_layernorm"), f"{layer.name}.mlp", inner_width)

    def head(self, x: Rows) -> Rows:
        return soft_cap(super().head(x), self.config["final_logit_softcapping"])

    # Settings

    def activation(self) -> Activation:
        return activation_named(self.config["hidden_activation"])

    def shares_cache(self, layer: Layer) -> bool:
        return layer.number >= self.config["num_hidden_layers"] - self.config["num_kv_shared_layers"]

    def attention_spec(self, layer: Layer) -> AttentionSpec:
        name = f"{layer.name}.self_attn"
        spec = super().attention_spec(layer)
        spec = replace(spec, scale=1.0, query_norm=self.read_norm(f"{name}.q_norm", spec.head_size))
        if self.shares_cache(layer):
            return spec
        value_norm = Norm(torch.ones(spec.head_size), None, self.config["rms_norm_eps"])
        return replace(spec, key_norm=self.read_norm(f"{name}.k_norm", spec.head_size), value_norm=value_norm)

    def head_size(self, layer: Layer) -> int:
        return self.own_settings(layer).get("head_dim") or super().head_size(layer)

    def num_kv_heads(self, layer: Layer) -> int:
        return self.own_settings(layer).get("num_key_value_heads") or super().num_kv_heads(layer)

    def own_settings(self, layer: Layer) -> Config:
        """Those in which a layer differs from the config. Older configs give them once for all full layers."""
        if "per_layer_config" in self.config:
            by_number = {int(key): own for key, own in (self.config["per_layer_config"] or {}).items()}
            own = by_number.get(layer.number, {})
            if others := own.keys() - PER_LAYER_KEYS:
                raise StartupError(f"{min(others)} in per_layer_config is not supported")
            return own
        if self.is_sliding(layer):
            return {}
        num_kv_heads = self.config["num_global_key_value_heads"] if self.config["attention_k_eq_v"] else None
        return {"head_dim": self.config["global_head_dim"], "num_key_value_heads": num_kv_heads}

    def is_sliding(self, layer: Layer) -> bool:
        """The last layer never is."""
        return super().is_sliding(layer) and layer.number + 1 < self.config["num_hidden_layers"]

    def slides_by_default(self, layer: Layer) -> bool:
        return (layer.number + 1) % SLIDING_PATTERN != 0

    def rope_parameters(self, layer: Layer) -> Config:
        by_kind = self.config.get("rope_parameters") or DEFAULT_ROPE
        return by_kind["sliding_attention" if self.is_sliding(layer) else "full_attention"]


class Gemma4(Gemma4Unified):
    defaults = Gemma4Unified.defaults | {
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "enable_moe_block": False,
    }

    def embed(self) -> Rows:
        x = super().embed()
        self.layer_inputs = self.embed_for_each_layer(x) if self.config["hidden_size_per_layer_input"] else []
        return x

    def embed_for_each_layer(self, x: Rows) -> list[Rows]:
        """Each is the sum of the token's own entry and of a projection of x, over the root of 2."""
        prefix = self.embedding_name.removesuffix("embed_tokens")
        width = self.config["hidden_size_per_layer_input"]
        widths = [width] * self.config["num_hidden_layers"]
        num_entries = self.config["vocab_size_per_layer_input"]
        if num_entries < self.config["vocab_size"]:
            raise StartupError("a vocab_size_per_layer_input below vocab_size is not supported")
        table = self.matrix(f"{prefix}embed_tokens_per_layer", num_entries, sum(widths))
        entries = self.program.embed(table) * (width / 2) ** 0.5
        projections = self.dense(x, f"{prefix}per_layer_model_projection", sum(widths)) * self.width**-0.5
        norm = self.read_norm(f"{prefix}per_layer_projection_norm", width)
        norm = replace(norm, scale=norm.scale * 0.5**0.5)
        pairs = zip(projections.split(*widths), entries.split(*widths), strict=True)
        return [projection.normalize(norm) + entry for projection, entry in pairs]

    def blocks(self, x: Rows, layer: Layer) -> Rows:
        x = super().blocks(x, layer)
        if not self.layer_inputs:
            return x
        own_input = self.layer_inputs[layer.number]
        gate = self.dense(x, f"{layer.name}.per_layer_input_gate", own_input.width).activate(self.activation())
        projected = self.dense(gate * own_input, f"{layer.name}.per_layer_projection", self.width)
        return x + self.norm(projected, f"{layer.name}.post_per_layer_input_norm")

    def feed_forward(self, x: Rows, layer: Layer) -> Rows:
        fed = super().feed_forward(x, layer)
        if not self.config["enable_moe_block"]:
            return fed
        fed = self.norm(fed, f"{layer.name}.post_feedforward_layernorm_1")
        return fed + self.norm(self.experts(x, layer.name), f"{layer.name}.post_feedforward_layernorm_2")

    def experts(self, x: Rows, name: str) -> Rows:
        count = self.config["num_experts"]
        router_scale = self.checkpoint.tensor(f"{name}.router.scale", self.width) * self.width**-0.5
        routed = x.normalize(Norm(router_scale, None, self.config["rms_norm_eps"]))
        ups, downs = self.expert_matrices(f"{name}.experts", count, self.config["moe_intermediate_size"])
        return self.norm(x, f"{name}.pre_feedforward_layernorm_2").experts(
            self.dense(routed, f"{name}.router.proj", count),
            ups,
            downs,
            top_k=self.config["top_k_experts"],
            renormalized=True,
            activation=self.activation(),
            expert_scales=self.checkpoint.tensor(f"{name}.router.per_expert_scale", count),
        )
