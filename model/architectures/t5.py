"""T5 and Flan-T5. The prompt is the encoder's input, and its cache slots hold the decoder's cross keys and values."""

import math
from dataclasses import replace

import torch

from ..checkpoint.folder import read_json
from ..program.builder import Rows
from ..program.ops import AttentionSpec
from ..program.program import Program
from ..program.weight import Weight
from .shared.architecture import Architecture, activation_named

MAX_POSITIONS = 2048  # T5's positions are relative and have no limit; this is the longest that Flan-T5 was tuned on


class T5(Architecture):
    defaults = {
        "feed_forward_proj": "relu",
        "layer_norm_epsilon": 1e-6,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "tie_word_embeddings": True,
    }
    aliases = {
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    }

    def build(self) -> Program:
        config = self.config
        tokens, head = self.checkpoint.table_and_head("shared.weight", config["vocab_size"], config["d_model"], True)
        spec = AttentionSpec(config["num_heads"], config["num_heads"], config["d_kv"], scale=1.0)
        num_decoder_layers = config.get("num_decoder_layers") or config["num_layers"]

        encoded = self.encode(tokens, spec)
        for layer in range(num_decoder_layers):  # the queries go unused
            queries, keys, values = self.project_qkv(encoded, f"decoder.block.{layer}.layer.1.EncDecAttention", spec)
            self.program.store(queries, keys, values, spec, layer)
        self.program.end_encoder()

        x = self.decode(tokens, spec, num_decoder_layers).select()
        is_scaled = config.get("scale_decoder_outputs", config["tie_word_embeddings"])
        logits = self.norm(x, "decoder.final_layer_norm", factor=x.width**-0.5 if is_scaled else 1).linear(head)
        generation = config | read_json(self.checkpoint.folder / "generation_config.json")
        start_token = generation.get("decoder_start_token_id") or 0
        return self.program.finish(logits, MAX_POSITIONS, start_token=start_token, overflows_float16=True)

    def encode(self, tokens: Weight, spec: AttentionSpec) -> Rows:
        spec = replace(spec, position_bias=self.position_bias("encoder"))
        x = self.program.embed(tokens)
        for layer in range(self.config["num_layers"]):
            name = f"encoder.block.{layer}.layer"
            normed = self.norm(x, f"{name}.0.layer_norm")
            queries, keys, values = self.project_qkv(normed, f"{name}.0.SelfAttention", spec)
            mixed = self.program.encoder_attention(queries, keys, values, spec)
            x = x + self.dense(mixed, f"{name}.0.SelfAttention.o", x.width)
            x = x + self.feed_forward(self.norm(x, f"{name}.1.layer_norm"), f"{name}.1.DenseReluDense")
        return self.norm(x, "encoder.final_layer_norm")

    def decode(self, tokens: Weight, cross_spec: AttentionSpec, num_layers: int) -> Rows:
        spec = replace(cross_spec, position_bias=self.position_bias("decoder"))
        x = self.program.embed(tokens)
        for layer in range(num_layers):
            name = f"decoder.block.{layer}.layer"
            normed = self.norm(x, f"{name}.0.layer_norm")
            queries, keys, values = self.project_qkv(normed, f"{name}.0.SelfAttention", spec)
            queries = self.program.store(queries, keys, values, spec, layer)
            mixed = self.program.attend(queries, spec, layer)
            x = x + self.dense(mixed, f"{name}.0.SelfAttention.o", x.width)

            queries = self.dense(self.norm(x, f"{name}.1.layer_norm"), f"{name}.1.EncDecAttention.q", spec.query_width)
            mixed = self.program.attend(queries, cross_spec, layer, over_input=True)
            x = x + self.dense(mixed, f"{name}.1.EncDecAttention.o", x.width)
            x = x + self.feed_forward(self.norm(x, f"{name}.2.layer_norm"), f"{name}.2.DenseReluDense")
        return x

    def project_qkv(self, x: Rows, name: str, spec: AttentionSpec) -> list[Rows]:
        return self.dense_parts(x, {f"{name}.{part}": spec.query_width for part in "qkv"})

    def feed_forward(self, x: Rows, name: str) -> Rows:
        kind = self.config["feed_forward_proj"]
        implied_activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        activation = activation_named(self.config.get("dense_act_fn", implied_activation))
        inner_width = self.config["d_ff"]
        if self.config.get("is_gated_act", kind.startswith("gated-")):
            gate, up = self.dense_parts(x, {f"{name}.wi_0": inner_width, f"{name}.wi_1": inner_width})
            inner = gate.activate(activation) * up
        else:
            inner = self.dense(x, f"{name}.wi", inner_width).activate(activation)
        return self.dense(inner, f"{name}.wo", x.width)

    def norm(self, x: Rows, name: str, factor: float = 1) -> Rows:
        norm = self.rms_norm(name, x.width, epsilon=self.config["layer_norm_epsilon"])
        return x.normalize(replace(norm, scale=norm.scale * factor))

    def position_bias(self, stack: str) -> torch.Tensor:
        """Near distances have a bucket each and far ones share logarithmically. An encoder has a half for each side."""
        num_buckets = self.config["relative_attention_num_buckets"]
        farthest = self.config["relative_attention_max_distance"]
        name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        table = self.matrix(name, num_buckets, self.config["num_heads"]).read().float()

        offsets = torch.arange(-MAX_POSITIONS, MAX_POSITIONS)  # a key's position less the query's
        per_side = num_buckets // 2 if stack == "encoder" else num_buckets
        distances = offsets.abs() if stack == "encoder" else (-offsets).clamp(min=0)
        num_exact = per_side // 2
        how_far = torch.log(distances.clamp(min=1) / num_exact) / math.log(farthest / num_exact)  # from 0 to 1
        far_buckets = num_exact + (how_far * (per_side - num_exact)).long()
        buckets = torch.where(distances < num_exact, distances, far_buckets.clamp(max=per_side - 1))
        buckets[offsets > 0] += num_buckets - per_side
        return table[buckets].T.contiguous()
