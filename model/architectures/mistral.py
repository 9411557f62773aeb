"""Mistral, with a sliding window in every layer, and Ministral, whose `layer_types` say which layers have it."""

from .shared.decoder import Decoder


class Mistral(Decoder):
    defaults = Decoder.defaults | {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
        "layer_types": None,
    }
