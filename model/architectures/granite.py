"""Granite: Llama with a multiplier on its embeddings, its scores, each block's output and its logits."""

from dataclasses import replace

from ..program.builder import Rows
from ..program.ops import AttentionSpec
from .llama import Llama
from .shared.decoder import Layer


class Granite(Llama):
    defaults = Llama.defaults | {
        "embedding_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
    }

    def embed(self) -> Rows:
        return super().embed() * self.config["embedding_multiplier"]

    def attention(self, x: Rows, layer: Layer) -> Rows:
        return super().attention(x, layer) * self.config["residual_multiplier"]

    def feed_forward(self, x: Rows, layer: Layer) -> Rows:
        return super().feed_forward(x, layer) * self.config["residual_multiplier"]

    def head(self, x: Rows) -> Rows:
        return super().head(x) / self.config["logits_scaling"]

    def attention_spec(self, layer: Layer) -> AttentionSpec:
        return replace(super().attention_spec(layer), scale=self.config["attention_multiplier"])
