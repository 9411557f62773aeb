"""Arguments that several kernels take."""

from typing import Any

import torch
from triton import next_power_of_2

from ....program.ops import Norm, Value
from ..memory import Memory

Arguments = dict[str, Any]


def matrix(name: str, tensor: torch.Tensor | None) -> Arguments:
    """Kernels take a matrix as `name` and NAME_STRIDE."""
    return {name: tensor, f"{name.upper()}_STRIDE": 0 if tensor is None else tensor.stride(0)}


def matrices(memory: Memory, **values: Value | None) -> Arguments:
    arguments: Arguments = {}
    for name, value in values.items():
        arguments |= matrix(name, memory.rows_of(value) if value else None)
    return arguments


def step_inputs(memory: Memory, *names: str) -> Arguments:
    return {name: memory.inputs[name] for name in names}


def norm_arguments(memory: Memory, norm: Norm | None, name: str = "norm") -> Arguments:
    return {
        f"{name}_scale": memory.on_card(norm and norm.scale),
        f"{name}_shift": memory.on_card(norm and norm.shift),
        f"{name}_epsilon": float(norm.epsilon) if norm else 0.0,
    }


def row_size(width: int) -> Arguments:
    return {"WIDTH": width, "PADDED": next_power_of_2(width)}
