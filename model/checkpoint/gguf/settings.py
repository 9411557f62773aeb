"""An architecture's keys in a file, as the parts of a config.json that several families share."""

from typing import Any

import numpy as np

from ...errors import StartupError
from .header import Header, StoredTensor
from .metadata import shown

Config = dict[str, Any]

MAX_CONTEXT = 2**25
KV_HEADS = "attention.head_count_kv"
# Keys that are not implemented, each with the values at which it does nothing.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.sliding_window": (0,),
    "attention.temperature_scale": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_gating_func": (1,),  # softmax
    "expert_weights_scale": (0, 1),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "tensor_data_layout": ("Meta AI original pth",),
}
OPTIONAL_PARTS = ("classifier.", "ssm.")  # converters write their keys even if there are no such layers
# The tensors say the same, or the family or another key decides whether they matter.
REDUNDANT_KEYS = {
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "max_position_embeddings",
    "vocab_size",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    # These two matter only to images.
    "rope.dimension_sections",
    "n_deepstack_layers",
}


class Settings:
    def __init__(self, header: Header, architecture: str) -> None:
        self.keys = header.metadata.under(architecture)
        self.tensors = header.tensors
        self.vocab_size = self.tensor("token_embd.weight").num_rows
        self.longest_side = max(max(tensor.shape) for tensor in self.tensors.values())

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise StartupError(f"{self.keys.path} has no tensor {name}")
        return self.tensors[name]

    def has_tensor(self, suffix: str | tuple[str, ...]) -> bool:
        """In any layer."""
        return any(name.endswith(suffix) for name in self.tensors)

    def size(self, key: str, default: int | None = None) -> int:
        """A width, or a count of heads or experts. Each is a factor of some tensor's side."""
        return self.keys.integer(key, default, least=1, most=self.longest_side)

    def num_layers(self, key: str = "block_count", default: int | None = None) -> int:
        return self.keys.integer(key, default, least=1, most=len(self.tensors))

    def context(self, key: str = "context_length", default: int | None = None) -> int:
        return self.keys.integer(key, default, least=2, most=MAX_CONTEXT)

    def head_size(self) -> int:
        return self.size("attention.key_length", self.size("embedding_length") // self.size("attention.head_count"))

    def check_heads_fill_width(self) -> None:
        """For a family whose heads have no size of their own."""
        width = self.size("embedding_length")
        if self.size("attention.head_count") * self.head_size() != width:
            raise self.keys.invalid("attention.head_count", f"the number of heads that fill a width of {width}")

    def kv_heads_by_layer(self, least: int) -> list[int]:
        num_heads = self.size("attention.head_count")
        if isinstance(self.keys.get(KV_HEADS, num_heads), np.ndarray):
            counts = self.keys.array(KV_HEADS, self.num_layers()).tolist()
        else:
            counts = [self.size(KV_HEADS, num_heads)] * self.num_layers()
        if any(type(count) is not int or count < least or num_heads % max(count, 1) for count in counts):
            raise self.keys.invalid(KV_HEADS, f"a factor of {num_heads}")
        return counts

    def shape(self, num_kv_heads: int | None = None) -> Config:
        """A family whose layers differ in their key-value heads reads those itself."""
        num_heads = self.size("attention.head_count")
        num_kv_heads = num_kv_heads or self.size(KV_HEADS, num_heads)
        if num_heads % num_kv_heads:
            raise self.keys.invalid(KV_HEADS, f"a factor of {num_heads}")
        head_size = self.head_size()
        if self.size("attention.value_length", head_size) != head_size:
            raise self.keys.unsupported("attention.value_length")
        return {
            "vocab_size": self.vocab_size,
            "hidden_size": self.size("embedding_length"),
            "num_hidden_layers": self.num_layers(),
            "num_attention_heads": num_heads,
            "num_key_value_heads": num_kv_heads,
            "head_dim": head_size,
            "max_position_embeddings": self.context(),
        }

    def inner_width(self, down: str = "blk.0.ffn_down.weight") -> int:
        """Of the feed-forward layer that ends in this tensor."""
        return self.tensor(down).shape[-1]

    def experts(self) -> Config:
        num_experts = self.size("expert_count")
        return {
            "num_experts": num_experts,
            "num_experts_per_tok": self.keys.integer("expert_used_count", least=1, most=num_experts),
        }

    def window(self, default: int = 0) -> int | None:
        return self.keys.integer("attention.sliding_window", default, most=MAX_CONTEXT) or None

    def sliding_layers(self, default_period: int, default_window: int = 0) -> Config:
        """The pattern is a flag for each layer, or a period whose last layer sees everything. 0 means none does."""
        key = "attention.sliding_window_pattern"
        num_layers = self.num_layers()
        if isinstance(self.keys.get(key, default_period), np.ndarray):
            slides = self.keys.array(key, num_layers).tolist()
        else:
            period = self.keys.integer(key, default_period, most=MAX_CONTEXT)
            slides = [not period or (layer + 1) % period != 0 for layer in range(num_layers)]
        window = self.window(default_window)
        layer_types = ["sliding_attention" if window and each else "full_attention" for each in slides]
        return {"sliding_window": window, "layer_types": layer_types}

    def floats(self, name: str, length: int) -> list[float]:
        """A small tensor of positive numbers that stands for a setting."""
        tensor = self.tensor(name)
        if tensor.type.name == "F32" and tensor.shape == (length,):
            values = tensor.read_rows(0, 1).view("<f4")[0]
            if np.isfinite(values).all() and values.min() > 0:
                return values.tolist()
        raise StartupError(f"{self.keys.path} is damaged: tensor {shown(name)} is not {length} positive floats")

    def refuse_the_rest(self) -> None:
        """Any of the architecture's keys that has not been asked for would have changed the model."""
        asked = self.keys.asked
        idle_prefixes = tuple(prefix for prefix in OPTIONAL_PARTS if not any(key.startswith(prefix) for key in asked))
        for key in self.keys.names():
            if key in asked or key in REDUNDANT_KEYS or key.startswith(idle_prefixes):
                continue
            value = self.keys.get(key)
            if isinstance(value, np.ndarray) or value not in NEUTRAL_VALUES.get(key, ()):
                raise self.keys.unsupported(key)
