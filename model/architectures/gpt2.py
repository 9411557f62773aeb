"""GPT-2, with optional grouped-query attention."""

from ..errors import StartupError
from ..program.builder import Rows
from ..program.ops import AttentionSpec
from ..program.program import Program
from ..program.weight import Weight
from .shared.architecture import Architecture, activation_named


class Gpt2(Architecture):
    defaults = {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    }
    aliases = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    is_transposed = True  # its matrices are stored as [input, output]

    def build(self) -> Program:
        config = self.config
        if config.get("add_cross_attention"):
            raise StartupError("GPT-2 with add_cross_attention is not supported")
        root = "transformer." if self.checkpoint.has("transformer.wpe.weight") else ""
        width = config["n_embd"]
        tied = config["tie_word_embeddings"]
        tokens, head = self.checkpoint.table_and_head(f"{root}wte.weight", config["vocab_size"], width, tied)
        positions = self.checkpoint.matrix(f"{root}wpe.weight", config["n_positions"], width)

        x = self.program.embed(tokens, positions)
        for layer in range(config["n_layer"]):
            name = f"{root}h.{layer}"
            x = x + self.attention(self.norm(x, f"{name}.ln_1"), f"{name}.attn", self.attention_spec(layer))
            x = x + self.feed_forward(self.norm(x, f"{name}.ln_2"), f"{name}.mlp")
            self.program.end_layer(x)
        logits = self.norm(x.select(), f"{root}ln_f").linear(head)
        return self.program.finish(logits, max_positions=config["n_positions"])

    def attention(self, x: Rows, name: str, spec: AttentionSpec) -> Rows:
        qkv = self.dense(x, f"{name}.c_attn", spec.query_width + 2 * spec.kv_width, bias=True)
        queries, keys, values = qkv.split(spec.query_width, spec.kv_width, spec.kv_width)
        mixed = self.program.attention(queries, keys, values, spec)
        return self.dense(mixed, f"{name}.c_proj", x.width, bias=True)

    def feed_forward(self, x: Rows, name: str) -> Rows:
        activation = activation_named(self.config["activation_function"])
        up = self.dense(x, f"{name}.c_fc", self.config.get("n_inner") or 4 * x.width, bias=True)
        return self.dense(up.activate(activation), f"{name}.c_proj", x.width, bias=True)

    def norm(self, x: Rows, name: str) -> Rows:
        return x.normalize(self.layer_norm(name, x.width, epsilon=self.config["layer_norm_epsilon"]))

    def matrix(self, name: str, width: int, depth: int) -> Weight:
        return self.checkpoint.matrix(f"{name}.weight", width, depth, transposed=self.is_transposed)

    def attention_spec(self, layer: int) -> AttentionSpec:
        num_heads = self.config["n_head"]
        head_size = self.config["n_embd"] // num_heads
        scale = head_size**-0.5 if self.config["scale_attn_weights"] else 1.0
        if self.config.get("scale_attn_by_inverse_layer_idx"):
            scale /= layer + 1
        return AttentionSpec(num_heads, self.config.get("num_key_value_heads") or num_heads, head_size, scale)
