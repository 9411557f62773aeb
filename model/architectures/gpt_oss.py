"""gpt-oss: attention with sinks, in a window in every other layer, and experts with biases and clamped activations."""

from dataclasses import replace

import torch

from ..errors import StartupError
from ..program.builder import Rows
from ..program.ops import CLAMP_LIMIT, CLAMPED_SLOPE, Activation, AttentionSpec, ExpertBiases
from ..program.weight import Weight
from .shared.architecture import Config
from .shared.decoder import Decoder, Layer
from .shared.rope_config import TRAINED_CONTEXT, given_rope_parameters

DEFAULT_SCALING = {"rope_type": "yarn", "factor": 32.0, "truncate": False, TRAINED_CONTEXT: 4096}
FIXED = {"swiglu_alpha": CLAMPED_SLOPE, "swiglu_limit": CLAMP_LIMIT}

ExpertWeights = tuple[list[Weight], list[Weight], ExpertBiases]  # the ups, the downs and their biases


class GptOss(Decoder):
    defaults = Decoder.defaults | FIXED
    defaults |= {
        "vocab_size": 201088,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "attention_bias": True,
        "sliding_window": 128,
        "layer_types": None,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }
    aliases = {"num_experts": "num_local_experts"}
    overflows_float16 = True

    def feed_forward(self, x: Rows, layer: Layer) -> Rows:
        for key, value in FIXED.items():
            if self.config[key] != value:
                raise StartupError(f"a {key} of {self.config[key]} is not supported, only {value}")
        name = f"{layer.name}.mlp.experts"
        read = self.read_each_expert if self.checkpoint.has(f"{name}.0.gate_proj.weight") else self.read_stacks
        ups, downs, biases = read(name, self.config["num_local_experts"], self.config["intermediate_size"])
        return x.experts(
            self.dense(x, f"{layer.name}.mlp.router", len(ups), bias=True),
            ups,
            downs,
            top_k=self.config["num_experts_per_tok"],
            renormalized=True,
            activation=Activation.CLAMPED_SILU,
            clamps_up=True,
            biases=biases,
        )

    def read_stacks(self, name: str, count: int, inner_width: int) -> ExpertWeights:
        """As transformers has them, with a gate's outputs and an up's taking turns."""
        checkpoint = self.checkpoint
        order = torch.arange(2 * inner_width).view(-1, 2).T.flatten()
        ups = checkpoint.stack(f"{name}.gate_up_proj", count, 2 * inner_width, self.width, transposed=True, order=order)
        downs = checkpoint.stack(f"{name}.down_proj", count, self.width, inner_width, transposed=True)
        up_biases = checkpoint.tensor(f"{name}.gate_up_proj_bias", count, 2 * inner_width)[:, order]
        return ups, downs, ExpertBiases(up_biases, checkpoint.tensor(f"{name}.down_proj_bias", count, self.width))

    def read_each_expert(self, name: str, count: int, inner_width: int) -> ExpertWeights:
        """As a GGUF file has them."""

        def biases(part: str, width: int) -> torch.Tensor:
            return torch.stack([self.checkpoint.tensor(f"{name}.{each}.{part}.bias", width) for each in range(count)])

        ups, downs = self.expert_matrices(name, count, inner_width)
        up_biases = torch.cat([biases("gate_proj", inner_width), biases("up_proj", inner_width)], dim=1)
        return ups, downs, ExpertBiases(up_biases, biases("down_proj", self.width))

    def attention_spec(self, layer: Layer) -> AttentionSpec:
        spec = super().attention_spec(layer)
        return replace(spec, sinks=self.checkpoint.tensor(f"{layer.name}.self_attn.sinks", spec.num_heads))

    def slides_by_default(self, layer: Layer) -> bool:
        return layer.number % 2 == 0

    def rope_parameters(self, layer: Layer) -> Config:
        return super().rope_parameters(layer) | ({} if given_rope_parameters(self.config) else DEFAULT_SCALING)
