"""The decoder that most families are a variation of: Llama's. A family overrides the methods where it differs."""

import json
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, NamedTuple

from ...checkpoint.reader import Checkpoint
from ...errors import StartupError
from ...program.builder import Rows
from ...program.ops import Activation, AttentionSpec, Norm
from ...program.program import Program
from ...program.rope import Rope
from ...program.weight import Weight
from .. import WRAPPERS
from .architecture import Architecture, Config, activation_named
from .rope_config import ScaledRope, read_rope, shared_rope_parameters

MATRIX_NAMES = ("gate_proj", "up_proj", "down_proj")  # of a feed-forward layer or an expert


class Layer(NamedTuple):
    number: int
    name: str  # in the checkpoint, such as "model.layers.0"


class Decoder(Architecture):
    """It reads `attention_bias`, `mlp_bias`, `sliding_window` and `layer_types` if a family's defaults have them."""

    defaults: ClassVar[Config] = {
        "vocab_size": 32000,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
    }
    embedding_name = "model.embed_tokens"
    layers_name = "model.layers"
    final_norm_name = "model.norm"
    has_head_norms = False  # self_attn.q_norm and k_norm, which all heads share
    has_zero_centered_norms = False  # whether the checkpoint holds each scale less one
    has_partial_rope = False  # else transformers' plain RoPE ignores partial_rotary_factor
    has_interleaved_rope = False  # whether RoPE pairs neighbouring channels
    overflows_float16 = False  # in its activations

    def __init__(self, checkpoint: Checkpoint, max_context: int | None = None) -> None:
        self.wrapper = WRAPPERS.get(checkpoint.config["model_type"])
        super().__init__(checkpoint, max_context)
        # A language model that was taken out of its wrapper may be saved under the names that it had there.
        if self.wrapper or checkpoint.has(f"{in_wrapper(self.embedding_name)}.weight"):
            self.embedding_name = in_wrapper(self.embedding_name)
            self.layers_name = in_wrapper(self.layers_name)
            self.final_norm_name = in_wrapper(self.final_norm_name)
        self.width: int = self.config["hidden_size"]
        self.ropes: dict[str, ScaledRope] = {}  # by their parameters, so that layers share a table

    def given_config(self) -> Config:
        config = self.checkpoint.config
        if not self.wrapper:
            return config
        text_config = config.get("text_config") or {}
        # Older configs have the key only in there. A stored head that differs is used in any case.
        tied = config.get("tie_word_embeddings", self.wrapper.ties_embeddings) or text_config.get("tie_word_embeddings")
        return text_config | {"tie_word_embeddings": bool(tied)}

    # The forward pass

    def build(self) -> Program:
        x = self.embed()
        for number in range(self.config["num_hidden_layers"]):
            x = self.layer(x, Layer(number, f"{self.layers_name}.{number}"))
            self.program.end_layer(x)
        logits = self.head(x.select())
        rope_limits = [each.max_positions for each in self.ropes.values()]
        max_positions = min(rope_limits or [self.config["max_position_embeddings"]])
        return self.program.finish(logits, max_positions, overflows_float16=self.overflows_float16)

    def embed(self) -> Rows:
        table, _ = self.table_and_head
        return self.program.embed(table)

    def layer(self, x: Rows, layer: Layer) -> Rows:
        x = x + self.attention(self.norm(x, f"{layer.name}.input_layernorm"), layer)
        return x + self.feed_forward(self.norm(x, f"{layer.name}.post_attention_layernorm"), layer)

    def attention(self, x: Rows, layer: Layer) -> Rows:
        spec = self.attention_spec(layer)
        queries, keys, values = self.project_qkv(x, layer, spec)
        mixed = self.program.attention(queries, keys, values, spec)
        return self.dense(mixed, f"{layer.name}.self_attn.o_proj", self.width, bias=self.option("attention_bias"))

    def project_qkv(self, x: Rows, layer: Layer, spec: AttentionSpec) -> list[Rows]:
        widths = {
            f"{layer.name}.self_attn.q_proj": spec.query_width,
            f"{layer.name}.self_attn.k_proj": spec.kv_width,
            f"{layer.name}.self_attn.v_proj": spec.kv_width,
        }
        return self.dense_parts(x, widths, bias=self.has_qkv_bias())

    def feed_forward(self, x: Rows, layer: Layer) -> Rows:
        return self.gated_mlp(x, f"{layer.name}.mlp", self.config["intermediate_size"])

    def head(self, x: Rows) -> Rows:
        _, head = self.table_and_head
        return self.norm(x, self.final_norm_name).linear(head)

    # Blocks

    def norm(self, x: Rows, name: str) -> Rows:
        return x.normalize(self.read_norm(name, x.width))

    def read_norm(self, name: str, *shape: int) -> Norm:
        norm = self.rms_norm(name, *shape, epsilon=self.config["rms_norm_eps"])
        return replace(norm, scale=norm.scale + 1) if self.has_zero_centered_norms else norm

    def gated_mlp(
        self, x: Rows, name: str, inner_width: int, matrix_names: tuple[str, str, str] = MATRIX_NAMES
    ) -> Rows:
        bias = self.option("mlp_bias")
        gate_name, up_name, down_name = (f"{name}.{each}" for each in matrix_names)
        gate, up = self.dense_parts(x, {gate_name: inner_width, up_name: inner_width}, bias)
        return self.dense(gate.activate(self.activation()) * up, down_name, x.width, bias)

    def mixture_of_experts(
        self,
        x: Rows,
        name: str,
        *,
        num_experts: int,
        inner_width: int,
        renormalized: bool,
        matrix_names: tuple[str, str, str] = MATRIX_NAMES,
    ) -> Rows:
        ups, downs = self.expert_matrices(f"{name}.experts", num_experts, inner_width, matrix_names)
        scores = self.dense(x, f"{name}.gate", num_experts)
        top_k = self.config["num_experts_per_tok"]
        return x.experts(scores, ups, downs, top_k=top_k, renormalized=renormalized, activation=self.activation())

    def expert_matrices(
        self, name: str, count: int, inner_width: int, matrix_names: tuple[str, str, str] = MATRIX_NAMES
    ) -> tuple[list[Weight], list[Weight]]:
        """Each expert's gate stacked on its up, and its down."""
        if self.checkpoint.has(f"{name}.gate_up_proj"):
            ups = self.checkpoint.stack(f"{name}.gate_up_proj", count, 2 * inner_width, self.width)
            return ups, self.checkpoint.stack(f"{name}.down_proj", count, self.width, inner_width)
        ups = []
        downs = []
        for expert in range(count):
            gate_name, up_name, down_name = (f"{name}.{expert}.{each}" for each in matrix_names)
            gate = self.matrix(gate_name, inner_width, self.width)
            up = self.matrix(up_name, inner_width, self.width)
            ups.append(Weight.stack(gate, up))
            downs.append(self.matrix(down_name, self.width, inner_width))
        return ups, downs

    @cached_property
    def table_and_head(self) -> tuple[Weight, Weight]:
        name = f"{self.embedding_name}.weight"
        tied = self.config["tie_word_embeddings"]
        return self.checkpoint.table_and_head(name, self.config["vocab_size"], self.width, tied)

    # Settings

    def activation(self) -> Activation:
        return activation_named(self.config["hidden_act"])

    def has_qkv_bias(self) -> bool:
        return bool(self.option("attention_bias"))

    def head_size(self, layer: Layer) -> int:
        return self.config.get("head_dim") or self.width // self.config["num_attention_heads"]

    def num_kv_heads(self, layer: Layer) -> int:
        return self.config.get("num_key_value_heads") or self.config["num_attention_heads"]

    def attention_spec(self, layer: Layer) -> AttentionSpec:
        head_size = self.head_size(layer)
        query_norm = key_norm = None
        if self.has_head_norms:
            query_norm = self.read_norm(f"{layer.name}.self_attn.q_norm", head_size)
            key_norm = self.read_norm(f"{layer.name}.self_attn.k_norm", head_size)
        return AttentionSpec(
            num_heads=self.config["num_attention_heads"],
            num_kv_heads=self.num_kv_heads(layer),
            head_size=head_size,
            scale=head_size**-0.5,
            window=self.window() if self.is_sliding(layer) else None,
            rope=self.rope(layer),
            query_norm=query_norm,
            key_norm=key_norm,
        )

    def window(self) -> int | None:
        """Of the sliding layers. Some families turn it off with a second key."""
        if "use_sliding_window" in self.defaults and not self.config["use_sliding_window"]:
            return None
        return self.option("sliding_window") or None

    def is_sliding(self, layer: Layer) -> bool:
        if not self.option("layer_types"):
            return self.slides_by_default(layer)
        kind = self.config["layer_types"][layer.number]
        if kind not in ("sliding_attention", "full_attention", "attention"):
            raise StartupError(f"{kind!r} in layer_types is not supported")
        return kind == "sliding_attention"

    def slides_by_default(self, layer: Layer) -> bool:
        """For a config with no `layer_types`."""
        return True

    def rope(self, layer: Layer) -> Rope | None:
        parameters = self.rope_parameters(layer)
        key = json.dumps([parameters, self.head_size(layer)])
        if key not in self.ropes:
            self.ropes[key] = read_rope(
                parameters,
                head_size=self.head_size(layer),
                max_positions=self.config["max_position_embeddings"],
                max_context=self.max_context,
                may_be_partial=self.has_partial_rope,
                interleaved=self.has_interleaved_rope,
            )
        return self.ropes[key].rope

    def rope_parameters(self, layer: Layer) -> Config:
        """In the form of transformers' `rope_parameters`."""
        return shared_rope_parameters(self.config)


def in_wrapper(name: str) -> str:
    return f"model.language_model.{name.removeprefix('model.')}"


def soft_cap(x: Rows, cap: float | None) -> Rows:
    """Squeeze x smoothly into (-cap, cap)."""
    return x if cap is None else (x / cap).activate(Activation.TANH) * cap
