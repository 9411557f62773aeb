"""A file's keys and tensors for RoPE, as transformers' `rope_parameters`."""

from ...errors import StartupError
from .settings import Config, Settings

DEFAULT_THETA = 10000.0
# Each holds a divisor for each pair's frequency. The first is how Llama 3's scaling is stored.
DIVISORS = "rope_freqs.weight"
SHORT_DIVISORS = "rope_factors_short.weight"
LONG_DIVISORS = "rope_factors_long.weight"
ROPE_TENSORS = (DIVISORS, SHORT_DIVISORS, LONG_DIVISORS)
STILL_DIVISOR = 1e20  # and anything larger: the converter's way of saying that a pair does not turn

TYPE = "rope.scaling.type"
MAGNITUDE = "rope.scaling.attn_factor"
TRUNCATES = "rope.scaling.yarn_truncate"
TRAINED_CONTEXT = "original_max_position_embeddings"


def read_rope(settings: Settings, may_be_partial: bool = False) -> Config:
    head_size = settings.head_size()
    width = settings.keys.integer("rope.dimension_count", head_size, least=2, most=head_size)
    if width % 2 or (width < head_size and not may_be_partial):
        raise settings.keys.unsupported("rope.dimension_count")
    parameters = {"rope_theta": read_theta(settings, "rope.freq_base")} | read_scaling(settings, num_pairs=width // 2)
    if width < head_size:
        parameters["partial_rotary_factor"] = share_of_head(width, head_size)
    return parameters


def read_proportional_rope(settings: Settings) -> Config:
    """Gemma 4's, in which only the fastest pairs turn."""
    head_size = settings.head_size()
    if head_size % 2 or settings.size("rope.dimension_count", head_size) != head_size:
        raise settings.keys.unsupported("rope.dimension_count")
    divisors = settings.floats(DIVISORS, head_size // 2)
    num_turning = divisors.count(1.0)
    if any(divisor < STILL_DIVISOR for divisor in divisors[num_turning:]):
        raise StartupError(f"tensor {DIVISORS} in {settings.keys.path} scales RoPE, which is not supported here")
    return {
        "rope_type": "proportional",
        "rope_theta": read_theta(settings, "rope.freq_base"),
        "partial_rotary_factor": share_of_head(2 * num_turning, head_size),
    }


def share_of_head(width: int, head_size: int) -> float:
    return (width + 0.5) / head_size  # its product with the head's size is floored


def read_theta(settings: Settings, key: str, default: float = DEFAULT_THETA) -> float:
    theta = settings.keys.number(key, default)
    if theta <= 1:
        raise settings.keys.invalid(key, "over 1")
    return theta


def read_scaling(settings: Settings, num_pairs: int) -> Config:
    keys = settings.keys
    kind = keys.text(TYPE, "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0)) or 1.0
    if kind == "none":
        factor = 1.0
    has_divisors = any(name in settings.tensors for name in ROPE_TENSORS)
    if has_divisors and kind in ("none", "linear", "longrope"):
        return read_divisors(settings, num_pairs, factor if kind == "linear" else 1.0)
    if kind in ("none", "linear"):
        return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    if kind != "yarn" or has_divisors:
        raise keys.unsupported(TYPE)
    return {
        "rope_type": "yarn",
        "factor": factor,
        TRAINED_CONTEXT: trained_context(settings),
        # The converter has written transformers' attention_factor under both keys. Here 0 stands for the default.
        "attention_factor": keys.number("rope.scaling.yarn_attn_factor", keys.number(MAGNITUDE, 0)),
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 0),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 0),
        "truncate": keys.flag(TRUNCATES, True),
    }


def read_divisors(settings: Settings, num_pairs: int, factor: float) -> Config:
    """One set of divisors is LongRoPE with the same set for short contexts and long ones."""
    has_one_set = DIVISORS in settings.tensors
    short = settings.floats(DIVISORS if has_one_set else SHORT_DIVISORS, num_pairs)
    long = short if has_one_set else settings.floats(LONG_DIVISORS, num_pairs)
    return {
        "rope_type": "longrope",
        "short_factor": [factor * divisor for divisor in short],
        "long_factor": [factor * divisor for divisor in long],
        TRAINED_CONTEXT: settings.context() if has_one_set else trained_context(settings),
        "attention_factor": settings.keys.number(MAGNITUDE, 1) or 1.0,
    }


def trained_context(settings: Settings) -> int:
    return settings.context("rope.scaling.original_context_length", settings.context())
