"""Qwen2 and 2.5, which have biases on the queries, keys and values, and Qwen3, which norms its heads."""

from .shared.decoder import Decoder, Layer


class Qwen(Decoder):
    defaults = Decoder.defaults | {
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "layer_types": None,
    }

    def slides_by_default(self, layer: Layer) -> bool:
        return layer.number >= self.config["max_window_layers"]


class Qwen2(Qwen):
    def has_qkv_bias(self) -> bool:
        return True


class Qwen3(Qwen):
    defaults = Qwen.defaults | {"head_dim": 128, "attention_bias": False}
    has_head_norms = True
