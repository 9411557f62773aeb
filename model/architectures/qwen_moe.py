"""Qwen's mixtures of experts. Qwen2-MoE also has a shared expert, which every token goes through."""

from ..program.builder import Rows
from ..program.ops import Activation
from .shared.decoder import Decoder, Layer


class QwenMoe(Decoder):
    defaults = Decoder.defaults | {
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    }

    def feed_forward(self, x: Rows, layer: Layer) -> Rows:
        is_listed = layer.number in (self.config["mlp_only_layers"] or [])
        is_skipped = (layer.number + 1) % self.config["decoder_sparse_step"] != 0
        if is_listed or is_skipped or self.config["num_experts"] == 0:
            return super().feed_forward(x, layer)
        return self.experts(x, f"{layer.name}.mlp")

    def experts(self, x: Rows, name: str) -> Rows:
        return self.mixture_of_experts(
            x,
            name,
            num_experts=self.config["num_experts"],
            inner_width=self.config["moe_intermediate_size"],
            renormalized=bool(self.config["norm_topk_prob"]),
        )

    def shared_expert(self, x: Rows, name: str) -> Rows:
        shared = self.gated_mlp(x, f"{name}.shared_expert", self.config["shared_expert_intermediate_size"])
        return shared * self.dense(x, f"{name}.shared_expert_gate", 1).activate(Activation.SIGMOID)


class Qwen2Moe(QwenMoe):
    defaults = QwenMoe.defaults | {
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "qkv_bias": True,
        "max_window_layers": 28,
        "layer_types": None,
    }

    def experts(self, x: Rows, name: str) -> Rows:
        shared = self.shared_expert(x, name)
        return super().experts(x, name) + shared

    def has_qkv_bias(self) -> bool:
        return self.config["qkv_bias"]

    def slides_by_default(self, layer: Layer) -> bool:
        return layer.number % 2 == 0 and layer.number < self.config["max_window_layers"]


class Qwen3Moe(QwenMoe):
    defaults = QwenMoe.defaults | {
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "attention_bias": False,
    }
    aliases = {"num_local_experts": "num_experts"}
    has_head_norms = True
