"""The language models of Qwen3-VL. Their RoPE has three axes, but on text all three are the position."""

from ..program.builder import Rows
from .qwen_moe import QwenMoe
from .shared.decoder import Decoder

DEFAULTS = {"vocab_size": 151936, "max_position_embeddings": 128000, "rope_theta": 500000.0, "attention_bias": False}


class Qwen3Vl(Decoder):
    defaults = Decoder.defaults | DEFAULTS | {"num_key_value_heads": 32, "head_dim": 128}
    has_head_norms = True


class Qwen3VlMoe(QwenMoe):
    defaults = Decoder.defaults | DEFAULTS
    defaults |= {
        "tie_word_embeddings": True,
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    }
    aliases = {"num_local_experts": "num_experts"}
    has_head_norms = True

    def experts(self, x: Rows, name: str) -> Rows:
        num_experts = self.config["num_experts"]
        inner_width = self.config["moe_intermediate_size"]
        return self.mixture_of_experts(x, name, num_experts=num_experts, inner_width=inner_width, renormalized=True)
