"""SmolLM3: Llama with no RoPE in every fourth layer."""

from ..program.rope import Rope
from .llama import Llama
from .shared.decoder import Layer


class SmolLm3(Llama):
    defaults = Llama.defaults | {
        "vocab_size": 128256,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
        "sliding_window": None,
        "layer_types": None,
    }

    def has_rope(self, layer: Layer) -> bool:
        if self.config["no_rope_layers"] is not None:
            return bool(self.config["no_rope_layers"][layer.number])  # despite the name, 1 marks a layer with RoPE
        return (layer.number + 1) % self.config["no_rope_layer_interval"] != 0

    def rope(self, layer: Layer) -> Rope | None:
        return super().rope(layer) if self.has_rope(layer) else None

    def slides_by_default(self, layer: Layer) -> bool:
        return bool(self.config.get("use_sliding_window")) and not self.has_rope(layer)
