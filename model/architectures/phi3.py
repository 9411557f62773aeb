"""Phi-3, 3.5 and 4: Llama with its projections stored already stacked, and often with LongRoPE."""

from ..program.builder import Rows
from ..program.ops import AttentionSpec
from .shared.architecture import Config
from .shared.decoder import Decoder, Layer
from .shared.rope_config import rope_type_of


class Phi3(Decoder):
    defaults = Decoder.defaults | {
        "vocab_size": 32064,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }
    has_partial_rope = True

    def project_qkv(self, x: Rows, layer: Layer, spec: AttentionSpec) -> list[Rows]:
        qkv = self.dense(x, f"{layer.name}.self_attn.qkv_proj", spec.query_width + 2 * spec.kv_width)
        return qkv.split(spec.query_width, spec.kv_width, spec.kv_width)

    def feed_forward(self, x: Rows, layer: Layer) -> Rows:
        inner_width = self.config["intermediate_size"]
        gate, up = self.dense(x, f"{layer.name}.mlp.gate_up_proj", 2 * inner_width).split(inner_width, inner_width)
        return self.dense(gate.activate(self.activation()) * up, f"{layer.name}.mlp.down_proj", self.width)

    def rope_parameters(self, layer: Layer) -> Config:
        parameters = super().rope_parameters(layer)
        if rope_type_of(parameters) in ("su", "yarn"):  # this family's earlier names for it
            return parameters | {"rope_type": "longrope"}
        return parameters
