"""GPT-NeoX and Pythia: attention and the feed-forward layer side by side, and RoPE on a part of each head."""

from dataclasses import replace

import torch

from ..program.builder import Rows
from ..program.ops import AttentionSpec, Norm
from .shared.architecture import Config
from .shared.decoder import Decoder, Layer
from .shared.rope_config import shared_rope_parameters


class GptNeox(Decoder):
    defaults = Decoder.defaults | {
        "vocab_size": 50432,
        "max_position_embeddings": 2048,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "rotary_emb_base": 10000.0,
        "rotary_pct": 0.25,
        "attention_bias": True,
        "use_parallel_residual": True,
    }
    embedding_name = "gpt_neox.embed_in"
    layers_name = "gpt_neox.layers"
    final_norm_name = "gpt_neox.final_layer_norm"
    has_partial_rope = True

    def layer(self, x: Rows, layer: Layer) -> Rows:
        if not self.config["use_parallel_residual"]:
            return super().layer(x, layer)
        attended = self.attention(self.norm(x, f"{layer.name}.input_layernorm"), layer)
        fed = self.feed_forward(self.norm(x, f"{layer.name}.post_attention_layernorm"), layer)
        return x + attended + fed

    def attention(self, x: Rows, layer: Layer) -> Rows:
        spec = self.attention_spec(layer)
        spec = replace(spec, num_kv_heads=spec.num_heads)
        queries, keys, values = self.project_qkv(x, layer, spec)
        mixed = self.program.attention(queries, keys, values, spec)
        return self.dense(mixed, f"{layer.name}.attention.dense", self.width, bias=self.config["attention_bias"])

    def project_qkv(self, x: Rows, layer: Layer, spec: AttentionSpec) -> list[Rows]:
        def regroup(stored: torch.Tensor) -> torch.Tensor:
            """The checkpoint has each head's query, key and value together."""
            return stored.unflatten(0, (spec.num_heads, 3, spec.head_size)).transpose(0, 1).flatten(0, 2)

        is_regrouped = self.checkpoint.has(f"{layer.name}.attention.qkv.weight")  # as it is in a GGUF file
        name = f"{layer.name}.attention.{'qkv' if is_regrouped else 'query_key_value'}"
        weight = self.matrix(name, 3 * self.width, self.width)
        if not is_regrouped:
            weight = weight.transformed(regroup)
        bias = None
        if self.has_qkv_bias():
            bias = self.checkpoint.tensor(f"{name}.bias", 3 * self.width)
            if not is_regrouped:
                bias = regroup(bias)
            # Where RoPE does not turn it, a key's bias adds the same to every score, and softmax ignores that.
            # Pythia's is 20 times the rest of the key, and would take most of the bits of a 16-bit cache.
            _, key_bias, _ = bias.view(3, spec.num_heads, spec.head_size)
            key_bias[:, spec.rope.width if spec.rope else 0 :] = 0
        return x.linear(weight, bias).split(self.width, self.width, self.width)

    def feed_forward(self, x: Rows, layer: Layer) -> Rows:
        up = self.dense(x, f"{layer.name}.mlp.dense_h_to_4h", self.config["intermediate_size"], bias=True)
        return self.dense(up.activate(self.activation()), f"{layer.name}.mlp.dense_4h_to_h", self.width, bias=True)

    def read_norm(self, name: str, *shape: int) -> Norm:
        return self.layer_norm(name, *shape, epsilon=self.config["layer_norm_eps"])

    def rope_parameters(self, layer: Layer) -> Config:
        own_names = {"rope_theta": self.config["rotary_emb_base"], "partial_rotary_factor": self.config["rotary_pct"]}
        return shared_rope_parameters(self.config | own_names)
