"""Gemma 2: a norm on both sides of each block, soft caps, and a sliding window in every other layer."""

from dataclasses import replace

from ..errors import StartupError
from ..program.builder import Rows
from ..program.ops import Activation, AttentionSpec
from .shared.architecture import activation_named
from .shared.decoder import Decoder, Layer, soft_cap


class Gemma(Decoder):
    """What Gemma 2 and 3 share."""

    defaults = Decoder.defaults | {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "attention_bias": False,
        "sliding_window": 4096,
        "layer_types": None,
        "final_logit_softcapping": None,
    }
    has_zero_centered_norms = True
    overflows_float16 = True

    def embed(self) -> Rows:
        return super().embed() * self.width**0.5

    def layer(self, x: Rows, layer: Layer) -> Rows:
        attended = self.attention(self.norm(x, f"{layer.name}.input_layernorm"), layer)
        x = x + self.norm(attended, f"{layer.name}.post_attention_layernorm")
        fed = self.feed_forward(self.norm(x, f"{layer.name}.pre_feedforward_layernorm"), layer)
        return x + self.norm(fed, f"{layer.name}.post_feedforward_layernorm")

    def head(self, x: Rows) -> Rows:
        return soft_cap(super().head(x), self.config["final_logit_softcapping"])

    def activation(self) -> Activation:
        return activation_named(self.config["hidden_activation"])

    def attention_spec(self, layer: Layer) -> AttentionSpec:
        if self.config.get("use_bidirectional_attention"):
            raise StartupError("use_bidirectional_attention in config.json is not supported")
        return replace(
            super().attention_spec(layer),
            scale=self.config["query_pre_attn_scalar"] ** -0.5,
            soft_cap=self.option("attn_logit_softcapping"),
        )


class Gemma2(Gemma):
    defaults = Gemma.defaults | {
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }

    def slides_by_default(self, layer: Layer) -> bool:
        return layer.number % 2 == 0
