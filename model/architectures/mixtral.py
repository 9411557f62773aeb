"""Mixtral: Mistral with a mixture of experts in place of each feed-forward layer."""

from ..program.builder import Rows
from .shared.decoder import Decoder, Layer


class Mixtral(Decoder):
    defaults = Decoder.defaults | {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }
    aliases = {"num_experts": "num_local_experts"}

    def feed_forward(self, x: Rows, layer: Layer) -> Rows:
        return self.mixture_of_experts(
            x,
            f"{layer.name}.block_sparse_moe",
            num_experts=self.config["num_local_experts"],
            inner_width=self.config["intermediate_size"],
            renormalized=True,
            matrix_names=("w1", "w3", "w2"),
        )
