"""Mistral, with a sliding window in every layer, and Ministral, whose `layer_types` say which layers have it.

Ministral 3 sharpens its attention as the position grows.
"""

from dataclasses import replace

from ..program.ops import AttentionSpec, QueryGrowth
from .shared.architecture import Config
from .shared.decoder import Decoder, Layer
from .shared.rope_config import TRAINED_CONTEXT, given_rope_parameters

MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    TRAINED_CONTEXT: 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Mistral(Decoder):
    defaults = Decoder.defaults | {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
        "layer_types": None,
    }


class Ministral3(Decoder):
    defaults = Decoder.defaults | {
        "vocab_size": 131072,
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": None,
        "sliding_window": None,
    }

    def rope_parameters(self, layer: Layer) -> Config:
        if given_rope_parameters(self.config):
            return {"rope_theta": Decoder.defaults["rope_theta"]} | super().rope_parameters(layer)
        return MINISTRAL3_ROPE

    def attention_spec(self, layer: Layer) -> AttentionSpec:
        parameters = self.rope_parameters(layer)
        rate = parameters.get("llama_4_scaling_beta")
        growth = QueryGrowth(rate, parameters[TRAINED_CONTEXT]) if rate else None
        return replace(super().attention_spec(layer), query_growth=growth)
