"""The base of every family: its config, and the blocks that are read from a checkpoint by name."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch

from ...checkpoint.reader import Checkpoint
from ...errors import StartupError
from ...program.builder import ProgramBuilder, Rows
from ...program.ops import Activation, Norm
from ...program.program import Program
from ...program.weight import Weight

Config = dict[str, Any]

# By the names that config.json gives them.
ACTIVATIONS = {
    "relu": Activation.RELU,
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


class Architecture(ABC):
    """A `name` is a module's in the checkpoint: "model.norm" stands for "model.norm.weight" and any bias."""

    defaults: ClassVar[Config] = {}  # what a key that config.json leaves out stands for
    aliases: ClassVar[dict[str, str]] = {}  # transformers takes some keys under a second name, which wins

    def __init__(self, checkpoint: Checkpoint, max_context: int | None = None) -> None:
        self.checkpoint = checkpoint
        self.max_context = max_context
        self.program = ProgramBuilder()
        given = self.given_config()
        aliased = {key: given[alias] for alias, key in self.aliases.items() if alias in given}
        self.config = self.defaults | given | aliased

    @abstractmethod
    def build(self) -> Program: ...

    def given_config(self) -> Config:
        return self.checkpoint.config

    def option(self, key: str) -> Any:
        """A setting that only some families have. In one whose `defaults` lack it, it is a stray key, and None."""
        return self.config[key] if key in self.defaults else None

    def matrix(self, name: str, width: int, depth: int) -> Weight:
        return self.checkpoint.matrix(f"{name}.weight", width, depth)

    def dense(self, x: Rows, name: str, width: int, bias: bool = False) -> Rows:
        """torch's Linear."""
        return x.linear(self.matrix(name, width, x.width), self._bias({name: width}) if bias else None)

    def dense_parts(self, x: Rows, widths: dict[str, int], bias: bool = False) -> list[Rows]:
        """Several Linears of one input, by name. They are computed as one product."""
        weight = Weight.stack(*(self.matrix(name, width, x.width) for name, width in widths.items()))
        return x.linear(weight, self._bias(widths) if bias else None).split(*widths.values())

    def convolution(
        self, x: Rows, name: str, num_taps: int, bias: bool = False, activation: Activation = Activation.NONE
    ) -> Rows:
        """torch's Conv1d, causal and with a group for each channel."""
        taps = self.checkpoint.tensor(f"{name}.weight", x.width, 1, num_taps)[:, 0].T
        return x.convolve(taps, self._bias({name: x.width}) if bias else None, activation)

    def rms_norm(self, name: str, *shape: int, epsilon: float) -> Norm:
        return Norm(self.checkpoint.tensor(f"{name}.weight", *shape), None, epsilon)

    def layer_norm(self, name: str, *shape: int, epsilon: float, bias: bool = True) -> Norm:
        scale = self.checkpoint.tensor(f"{name}.weight", *shape)
        shift = self.checkpoint.tensor(f"{name}.bias", *shape) if bias else torch.zeros(shape)
        return Norm(scale, shift, epsilon)

    def _bias(self, widths: dict[str, int]) -> torch.Tensor:
        return torch.cat([self.checkpoint.tensor(f"{name}.bias", width) for name, width in widths.items()])


def activation_named(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise StartupError(f"the activation {name!r} is not supported")
    return ACTIVATIONS[name]
