"""Gemma 3: Gemma 2 with norms on its heads in place of their soft cap, and a RoPE for each kind of layer."""

from .gemma2 import Gemma
from .shared.architecture import Config
from .shared.decoder import Layer
from .shared.rope_config import layer_rope_parameters


class Gemma3(Gemma):
    defaults = Gemma.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
    has_head_norms = True

    def slides_by_default(self, layer: Layer) -> bool:
        return (layer.number + 1) % self.config["sliding_window_pattern"] != 0

    def rope_parameters(self, layer: Layer) -> Config:
        sliding_theta = self.config["rope_local_base_freq"]
        return layer_rope_parameters(self.config, self.is_sliding(layer), sliding_theta)

    def given_config(self) -> Config:
        # A wrapper has an output head of its own, with no soft cap.
        return super().given_config() | ({"final_logit_softcapping": None} if self.wrapper else {})
