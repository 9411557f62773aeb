"""From a checkpoint to its Program."""

from importlib import import_module

from ..checkpoint.reader import Checkpoint
from ..errors import StartupError
from ..options import Quantization
from ..program import int4
from ..program.optimize import optimize
from ..program.program import Program
from . import ARCHITECTURES, model_type_of
from .shared.architecture import Architecture


def build_program(checkpoint: Checkpoint, max_context: int | None = None, quantize: Quantization = "none") -> Program:
    """The model's ops, fused for a back end to run. `max_context` is the operator's, which LongRoPE depends on."""
    return optimize(trace_program(checkpoint, max_context, quantize))


def trace_program(checkpoint: Checkpoint, max_context: int | None = None, quantize: Quantization = "none") -> Program:
    """The model's ops as its family wrote them. int8 is left to the back ends, as each has its own layout for it."""
    family = family_of(model_type_of(checkpoint.config))
    try:
        program = family(checkpoint, max_context).build()
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}") from error
    except (TypeError, ValueError, ZeroDivisionError, IndexError, AttributeError) as error:
        raise StartupError(f"config.json holds a value of the wrong kind: {error}") from error
    checkpoint.check_all_used()
    return int4.with_rounded_weights(program) if quantize == "int4" else program


def family_of(model_type: str) -> type[Architecture]:
    module_name, class_name = ARCHITECTURES[model_type].split(".")
    return getattr(import_module(f".{module_name}", __package__), class_name)
