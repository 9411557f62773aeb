"""Each architecture is a module whose `build` turns a checkpoint into a Program."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..errors import StartupError

if TYPE_CHECKING:
    from ..checkpoint.reader import Checkpoint
    from ..program.builder import Program

# From config.json's model_type to a module's name, so that a model can be checked without importing torch.
ARCHITECTURES = {
    "gpt2": "gpt2",
    "gpt_bigcode": "bigcode",
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], "llama"),
    **dict.fromkeys(["mixtral", "qwen3_moe"], "moe"),
    "bert": "bert",
    "t5": "t5",
}


def architecture_of(config: dict[str, Any]) -> str:
    model_type = str(config.get("model_type"))
    if model_type not in ARCHITECTURES:
        raise StartupError(f"the architecture {model_type!r} is not supported; these are: {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[model_type]


def with_aliases(config: dict[str, Any], aliases: dict[str, str]) -> dict[str, Any]:
    """transformers takes some keys under a second name, which wins."""
    return config | {key: config[alias] for alias, key in aliases.items() if alias in config}


def build_program(checkpoint: Checkpoint) -> Program:
    module = import_module(f"{__name__}.{architecture_of(checkpoint.config)}")
    try:
        return module.build(checkpoint)
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}") from None
    except (TypeError, ZeroDivisionError, IndexError, AttributeError) as error:
        raise StartupError(f"config.json holds a value of the wrong kind: {error}") from None
