"""The quantization_config of compressed-tensors. What it says of activations and the cache changes no weight."""

import re

from .scheme import EMBEDDINGS, LINEARS, Rule, Scheme, rule
from .values import Settings, block_shape, group_size, one_of, refuse_if_set, unsupported

FORMATS = ["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"]
CLASSES = {"Linear": LINEARS, "Embedding": EMBEDDINGS}
READ_KEYS = {"type", "num_bits", "symmetric", "strategy", "group_size", "block_structure", "actorder"}
IDLE_KEYS = {"observer", "observer_kwargs", "scale_dtype", "zp_dtype"}  # of calibration, or plain from the tensors


def compressed_tensors_rules(settings: Settings) -> list[Rule]:
    refuse_if_set(settings, "transform_config", "moe_sparsity_config")
    sparsity = settings.get("sparsity_config")
    if sparsity and sparsity.get("format") != "dense":  # which stores its zeros like any other weight
        raise unsupported("sparsity_config", sparsity)

    schemes: dict[str, Scheme | None] = {}  # by target
    for name, group in (settings.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            raise unsupported(name, group)
        scheme = None
        if group.get("weights") is not None:
            one_of(group, "format", FORMATS, default=settings.get("format"))
            scheme = weights_scheme(group["weights"])
        schemes |= dict.fromkeys(group.get("targets") or [], scheme)

    ignored = [rule(pattern_of(target), None) for target in settings.get("ignore") or []]
    return ignored + [rule(pattern_of(target), schemes[target]) for target in sorted(schemes, key=precedence)]


def weights_scheme(weights: Settings) -> Scheme:
    refuse_if_set(weights, *sorted(weights.keys() - READ_KEYS - IDLE_KEYS))
    is_float = one_of(weights, "type", ["int", "float"], default="int") == "float"
    block_rows, group = scale_block(weights)
    return Scheme(
        "compressed-tensors",
        bits=one_of(weights, "num_bits", [8] if is_float else range(2, 9), default=8),
        group=group,
        block_rows=block_rows,
        is_float=is_float,
        is_symmetric=one_of(weights, "symmetric", [True] if is_float else [True, False], default=True),
        is_reordered=weights.get("actorder") in (True, "group", "dynamic"),
    )


def scale_block(weights: Settings) -> tuple[int | None, int | None]:
    """How many outputs share a scale, and how many inputs. None is all of them."""
    implied = {None: "tensor", -1: "channel"}.get(weights.get("group_size"), "group")
    match one_of(weights, "strategy", ["tensor", "channel", "group", "block"], default=implied):
        case "tensor":
            return None, None
        case "channel":
            return 1, None
        case "group":
            return 1, group_size(weights)
        case _:
            return block_shape("block_structure", weights.get("block_structure"))


def pattern_of(target: str) -> str:
    if target.startswith("re:"):
        return target.removeprefix("re:")
    return CLASSES.get(target, f"{re.escape(target)}$")


def precedence(target: str) -> tuple[bool, bool, str]:
    """A name comes before a pattern, and a pattern before a class."""
    return target in CLASSES, target.startswith("re:"), target
