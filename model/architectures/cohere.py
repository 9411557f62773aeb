"""Cohere's Command R: attention and the feed-forward layer side by side behind one layer norm, and scaled logits."""

from dataclasses import replace

from ..program.builder import Rows
from ..program.ops import AttentionSpec, Norm
from .shared.decoder import Decoder, Layer


class Cohere(Decoder):
    defaults = Decoder.defaults | {
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "rope_theta": 500000.0,
        "layer_norm_eps": 1e-5,
        "logit_scale": 0.0625,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "use_qk_norm": False,
    }
    has_interleaved_rope = True

    def layer(self, x: Rows, layer: Layer) -> Rows:
        normed = self.norm(x, f"{layer.name}.input_layernorm")
        return x + self.attention(normed, layer) + self.feed_forward(normed, layer)

    def head(self, x: Rows) -> Rows:
        return super().head(x) * self.config["logit_scale"]

    def read_norm(self, name: str, *shape: int) -> Norm:
        return self.layer_norm(name, *shape, epsilon=self.config["layer_norm_eps"], bias=False)

    def attention_spec(self, layer: Layer) -> AttentionSpec:
        spec = super().attention_spec(layer)
        if not self.config["use_qk_norm"]:
            return spec
        # Each head has its own weights, which has_head_norms does not cover.
        return replace(
            spec,
            query_norm=self.read_norm(f"{layer.name}.self_attn.q_norm", spec.num_heads, spec.head_size),
            key_norm=self.read_norm(f"{layer.name}.self_attn.k_norm", spec.num_kv_heads, spec.head_size),
        )
