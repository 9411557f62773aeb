"""OLMo 2, which norms each block's output and not its input, and OLMo 3, which adds sliding layers."""

from ..program.builder import Rows
from ..program.ops import AttentionSpec
from .shared.architecture import Config
from .shared.decoder import Decoder, Layer
from .shared.rope_config import layer_rope_parameters


class Olmo2(Decoder):
    defaults = Decoder.defaults | {
        "vocab_size": 50304,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "attention_bias": False,
    }

    def layer(self, x: Rows, layer: Layer) -> Rows:
        x = x + self.norm(self.attention(x, layer), f"{layer.name}.post_attention_layernorm")
        return x + self.norm(self.feed_forward(x, layer), f"{layer.name}.post_feedforward_layernorm")

    def project_qkv(self, x: Rows, layer: Layer, spec: AttentionSpec) -> list[Rows]:
        """The queries and the keys are each normed across all their heads at once."""
        queries, keys, values = super().project_qkv(x, layer, spec)
        queries = self.norm(queries, f"{layer.name}.self_attn.q_norm")
        keys = self.norm(keys, f"{layer.name}.self_attn.k_norm")
        return [queries, keys, values]


class Olmo3(Olmo2):
    defaults = Olmo2.defaults | {"rope_theta": 5e5, "sliding_window": 4096, "layer_types": None}

    def slides_by_default(self, layer: Layer) -> bool:
        return (layer.number + 1) % 4 != 0

    def rope_parameters(self, layer: Layer) -> Config:
        """An older config's `rope_theta` is for both kinds of layer, though transformers 5 gives it to only one."""
        return layer_rope_parameters(self.config, self.is_sliding(layer), sliding_theta=self.config["rope_theta"])
