"""GPT-BigCode: GPT-2 with one key-value head, and with its matrices stored the usual way round."""

from ..checkpoint.reader import Checkpoint
from ..errors import StartupError
from ..program.builder import Program
from . import gpt2


def build(checkpoint: Checkpoint) -> Program:
    if not checkpoint.config.get("multi_query", True):
        raise StartupError("GPT-BigCode is supported only with multi_query")
    fixed = {"num_key_value_heads": 1, "scale_attn_by_inverse_layer_idx": False}
    checkpoint.config = {"activation_function": "gelu_pytorch_tanh"} | checkpoint.config | fixed
    return gpt2.build(checkpoint, transposed=False)
