"""GPT-BigCode: GPT-2 with one key-value head, and with its matrices stored the usual way round."""

from ..errors import StartupError
from .gpt2 import Gpt2
from .shared.architecture import Config


class BigCode(Gpt2):
    defaults = Gpt2.defaults | {"activation_function": "gelu_pytorch_tanh"}
    is_transposed = False

    def given_config(self) -> Config:
        given = super().given_config()
        if not given.get("multi_query", True):
            raise StartupError("GPT-BigCode is supported only with multi_query")
        return given | {"num_key_value_heads": 1, "scale_attn_by_inverse_layer_idx": False}
