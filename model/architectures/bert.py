"""BERT, as sentence-transformers ships it: an embedding model, or a cross-encoder that scores a pair of texts."""

from dataclasses import replace
from typing import Any

import torch

from ..checkpoint.pooling import module_paths, read_pooling
from ..checkpoint.reader import Checkpoint, Weight
from ..errors import StartupError
from ..program.builder import Activation, Norm, Program

DEFAULTS: dict[str, Any] = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512}


def build(checkpoint: Checkpoint) -> Program:
    config = DEFAULTS | checkpoint.config
    if config.get("is_decoder") or config.get("position_embedding_type", "absolute") != "absolute":
        raise StartupError("BERT is supported only as an encoder with absolute positions")
    width, inner, num_heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    root = "bert." if checkpoint.has("bert.embeddings.word_embeddings.weight") else ""
    pooling = read_pooling(checkpoint.folder)
    scores_pairs = checkpoint.has("classifier.weight") and "Pooling" not in module_paths(checkpoint.folder)

    def norm(name: str) -> Norm:
        parts = ("gamma", "beta") if checkpoint.has(f"{root}{name}.LayerNorm.gamma") else ("weight", "bias")
        scale, shift = (checkpoint.vector(f"{root}{name}.LayerNorm.{part}", width) for part in parts)
        return Norm(scale, shift, config["layer_norm_eps"])

    def dense(outputs: int, inputs: int, *names: str) -> tuple[Weight, torch.Tensor]:
        weight = Weight.stack(*(checkpoint.matrix(f"{name}.weight", outputs, inputs) for name in names))
        return weight, torch.cat([checkpoint.vector(f"{name}.bias", outputs) for name in names])

    def table(name: str, size: int) -> Weight:
        return checkpoint.matrix(f"{root}embeddings.{name}_embeddings.weight", size, width)

    # A token of a pair's second text has the id vocab_size + its own, and its row holds the segment's embedding too.
    words, segments = table("word", config["vocab_size"]), table("token_type", config.get("type_vocab_size", 2)).read()
    tokens = [replace(words, read=lambda at=at: words.read().float() + segments[at]) for at in range(1 + scores_pairs)]  # type: ignore[misc]
    limit = min(config["max_position_embeddings"], pooling.max_tokens or config["max_position_embeddings"])
    program = Program(num_heads, num_heads, width // num_heads, limit)
    x = program.embed(Weight.stack(*tokens), table("position", config["max_position_embeddings"]))
    x = program.normalize(x, norm("embeddings"))
    for layer in range(config["num_hidden_layers"]):
        name = f"encoder.layer.{layer}"
        at, parts = root + name, ("query", "key", "value")
        qkv = program.linear(x, *dense(width, width, *(f"{at}.attention.self.{part}" for part in parts)))
        mixed = program.attend_to_input(program.store(qkv, 0), 0, program.head_size**-0.5)
        x = program.linear(mixed, *dense(width, width, f"{at}.attention.output.dense"), residual=x)
        x = program.normalize(x, norm(f"{name}.attention.output"))
        activation = Activation.named(config["hidden_act"])
        up = program.linear(x, *dense(inner, width, f"{at}.intermediate.dense"), activation=activation)
        x = program.linear(up, *dense(width, inner, f"{at}.output.dense"), residual=x)
        x = program.normalize(x, norm(f"{name}.output"))
    x = program.pool(x, mean=pooling.is_mean and not scores_pairs)
    if scores_pairs:
        x = program.linear(x, *dense(width, width, f"{root}pooler.dense"), activation=Activation.TANH)
        program.linear(x, *dense(1, width, "classifier"))
    program.end_encoder("rerank" if scores_pairs else "embed")
    return program
