"""quantization_config, for each method. What is not implemented is refused by name."""

import re
from collections.abc import Callable

from ...errors import StartupError
from .compressed_tensors import compressed_tensors_rules
from .scheme import LINEARS, Quantization, Rule, Scheme, rule
from .values import Settings, block_shape, group_size, one_of, refuse_if_set

GPTQ_FORMATS = ["gptq", "gptq_v2"]


def read_quantization(config: Settings) -> Quantization | None:
    """`config` is config.json."""
    settings = config.get("quantization_config")
    if not settings and isinstance(config.get("text_config"), dict):
        settings = config["text_config"].get("quantization_config")
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if not isinstance(method, str) or method not in METHODS:
        raise StartupError(
            f"this checkpoint is quantized with {method or 'no quant_method'}, which is not supported:"
            f" serve the original weights, or a copy in one of {', '.join(METHODS)}"
        )
    try:
        return Quantization(METHODS[method](settings))
    except (TypeError, ValueError, AttributeError, re.error) as error:
        raise StartupError(f"quantization_config holds a value of the wrong kind: {error}") from None


def awq_rules(settings: Settings) -> list[Rule]:
    return overridable_rules(settings, awq_scheme)


def awq_scheme(settings: Settings) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        one_of(settings, key, ["gemm"], default="gemm")
    if settings.get("backend") == "llm-awq":  # the others name a kernel, and this one a layout
        refuse_if_set(settings, "backend")
    return Scheme(
        "awq",
        bits=one_of(settings, "bits", [4], default=4),
        group=group_size(settings, default=128),
        is_symmetric=not settings.get("zero_point", True),
    )


def gptq_rules(settings: Settings) -> list[Rule]:
    return overridable_rules(settings, gptq_scheme)


def gptq_scheme(settings: Settings) -> Scheme:
    refuse_if_set(settings, "is_marlin_format")
    method = one_of(settings, "format", GPTQ_FORMATS, default="gptq")
    group = group_size(settings, default=128)
    has_static_groups = settings.get("static_groups") or (settings.get("meta") or {}).get("static_groups")
    return Scheme(
        one_of(settings, "checkpoint_format", GPTQ_FORMATS, default=method),
        bits=one_of(settings, "bits", [2, 3, 4, 8]),
        group=group,
        is_symmetric=bool(settings.get("sym", True)),
        is_reordered=bool(settings.get("desc_act") and group and not has_static_groups),
    )


def overridable_rules(settings: Settings, scheme_of: Callable[[Settings], Scheme]) -> list[Rule]:
    """GPTQModel writes both AWQ and GPTQ. Its `dynamic` gives some modules other settings, or with "-:" none."""

    def checked_scheme(own: Settings) -> Scheme:
        refuse_if_set(own, "rotation", "adapter")
        one_of(own, "pack_dtype", ["int32"], default="int32")
        return scheme_of(own)

    rules = left_out(settings)
    for pattern, overrides in (settings.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            rules.append(rule(pattern.removeprefix("-:"), None))
        else:
            rules.append(rule(pattern.removeprefix("+:"), checked_scheme(settings | overrides)))
    scheme = checked_scheme(settings)
    return [*rules, rule(LINEARS, scheme)]


def fp8_rules(settings: Settings) -> list[Rule]:
    one_of(settings, "fmt", ["e4m3"], default="e4m3")
    one_of(settings, "scale_fmt", ["float", "ue8m0"], default="float")
    one_of(settings, "expert_dtype", ["fp8"], default="fp8")
    one_of(settings, "activation_scheme", ["dynamic", "static"], default="dynamic")
    refuse_if_set(settings, "weight_scale_semantics")  # GPTQModel's, whose scales divide
    rows, group = block_shape("weight_block_size", settings.get("weight_block_size") or [128, 128])
    return [*left_out(settings), rule(LINEARS, Scheme("fp8", bits=8, group=group, block_rows=rows, is_float=True))]


def mxfp4_rules(settings: Settings) -> list[Rule]:
    """Only stacks of experts are stored so."""
    return [rule(r".*\.experts\.", Scheme("mxfp4", bits=4, group=32))]


def left_out(settings: Settings) -> list[Rule]:
    names = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or []
    if not settings.get("lm_head"):
        names = [*names, "lm_head"]
    return [rule(rf"(.*\.)?{re.escape(name)}(\.|$)", None) for name in names]


METHODS: dict[str, Callable[[Settings], list[Rule]]] = {
    "awq": awq_rules,
    "gptq": gptq_rules,
    "compressed-tensors": compressed_tensors_rules,
    "fp8": fp8_rules,
    "mxfp4": mxfp4_rules,
}
