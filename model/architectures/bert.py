"""BERT, as sentence-transformers ships it: an embedding model, or a cross-encoder that scores a pair of texts."""

from ..checkpoint.pooling import module_paths
from ..errors import StartupError
from ..program.builder import Rows
from ..program.ops import Activation, AttentionSpec, Norm
from ..program.program import Program
from ..program.weight import Weight
from .shared.architecture import Architecture, activation_named


class Bert(Architecture):
    defaults = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512, "type_vocab_size": 2}

    def build(self) -> Program:
        config = self.config
        if config.get("is_decoder") or config.get("position_embedding_type", "absolute") != "absolute":
            raise StartupError("BERT is supported only as an encoder with absolute positions")
        root = "bert." if self.checkpoint.has("bert.embeddings.word_embeddings.weight") else ""
        pooling = self.checkpoint.pooling()
        is_reranker = self.checkpoint.has("classifier.weight") and "Pooling" not in module_paths(self.checkpoint.folder)
        max_positions = min(config["max_position_embeddings"], pooling.max_tokens or config["max_position_embeddings"])

        x = self.embed(f"{root}embeddings", num_segments=2 if is_reranker else 1)
        for layer in range(config["num_hidden_layers"]):
            name = f"{root}encoder.layer.{layer}"
            x = self.norm(x + self.attention(x, f"{name}.attention"), f"{name}.attention.output.LayerNorm")
            x = self.norm(x + self.feed_forward(x, name), f"{name}.output.LayerNorm")
        if not is_reranker:
            return self.program.finish(x.pool(mean=pooling.is_mean), max_positions, task="embed")
        pooled = self.dense(x.pool(mean=False), f"{root}pooler.dense", x.width, bias=True)
        score = self.dense(pooled.activate(Activation.TANH), "classifier", 1, bias=True)
        return self.program.finish(score, max_positions, task="rerank")

    def embed(self, name: str, num_segments: int) -> Rows:
        """A token of a pair's second text has the id vocab_size + its own. A row includes its segment's embedding."""
        width = self.config["hidden_size"]
        words = self.matrix(f"{name}.word_embeddings", self.config["vocab_size"], width)
        segments = self.matrix(f"{name}.token_type_embeddings", self.config["type_vocab_size"], width).read()
        positions = self.matrix(f"{name}.position_embeddings", self.config["max_position_embeddings"], width)

        def in_segment(segment: int) -> Weight:
            return words.transformed(lambda table: table.float() + segments[segment])

        tokens = Weight.stack(*map(in_segment, range(num_segments)))
        return self.norm(self.program.embed(tokens, positions), f"{name}.LayerNorm")

    def attention(self, x: Rows, name: str) -> Rows:
        num_heads = self.config["num_attention_heads"]
        head_size = x.width // num_heads
        spec = AttentionSpec(num_heads, num_heads, head_size, scale=head_size**-0.5)
        widths = {f"{name}.self.{part}": x.width for part in ("query", "key", "value")}
        queries, keys, values = self.dense_parts(x, widths, bias=True)
        mixed = self.program.encoder_attention(queries, keys, values, spec)
        return self.dense(mixed, f"{name}.output.dense", x.width, bias=True)

    def feed_forward(self, x: Rows, name: str) -> Rows:
        activation = activation_named(self.config["hidden_act"])
        up = self.dense(x, f"{name}.intermediate.dense", self.config["intermediate_size"], bias=True)
        return self.dense(up.activate(activation), f"{name}.output.dense", x.width, bias=True)

    def norm(self, x: Rows, name: str) -> Rows:
        epsilon = self.config["layer_norm_eps"]
        if not self.checkpoint.has(f"{name}.gamma"):
            return x.normalize(self.layer_norm(name, x.width, epsilon=epsilon))
        # The first checkpoints kept TensorFlow's names.
        scale = self.checkpoint.tensor(f"{name}.gamma", x.width)
        shift = self.checkpoint.tensor(f"{name}.beta", x.width)
        return x.normalize(Norm(scale, shift, epsilon))
