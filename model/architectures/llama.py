"""Llama 2 and 3, and SmolLM2: the shared decoder as it stands."""

from .shared.decoder import Decoder


class Llama(Decoder):
    defaults = Decoder.defaults | {
        "max_position_embeddings": 2048,
        "attention_bias": False,
        "mlp_bias": False,
    }
