"""From config.json's settings for RoPE to a Rope, for each way of scaling it to a longer context."""

import logging
import math
from typing import NamedTuple

import torch

from ...errors import StartupError
from ...program.rope import Rope
from .architecture import Config

log = logging.getLogger("redpoll.loading")

TRAINED_CONTEXT = "original_max_position_embeddings"  # before the scaling


class ScaledRope(NamedTuple):
    rope: Rope
    max_positions: int  # that it serves


def given_rope_parameters(config: Config) -> Config:
    """Under their older key or their newer one. Empty if the config has neither."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def shared_rope_parameters(config: Config) -> Config:
    """For a family whose layers all have one RoPE. Older configs spread its settings over several keys."""
    parameters = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
    parameters |= given_rope_parameters(config)
    if any(isinstance(value, dict) for value in parameters.values()):
        raise StartupError("rope_parameters for each kind of layer are not supported in this architecture")
    if config.get(TRAINED_CONTEXT):
        parameters[TRAINED_CONTEXT] = config[TRAINED_CONTEXT]
    return parameters


def layer_rope_parameters(config: Config, is_sliding: bool, sliding_theta: float) -> Config:
    """For a family whose sliding layers have a RoPE of their own. An older config's scaling is not for those."""
    by_kind = config.get("rope_parameters") or {}
    if by_kind and not by_kind.keys() & {"sliding_attention", "full_attention"}:
        raise StartupError("rope_parameters in config.json must be given for full_attention and sliding_attention")
    if is_sliding:
        return {"rope_theta": sliding_theta} | (by_kind.get("sliding_attention") or {})
    scaling = config.get("rope_scaling") or {}
    return {"rope_theta": config["rope_theta"]} | (by_kind.get("full_attention") or {}) | scaling


def rope_type_of(parameters: Config) -> str:
    return parameters.get("rope_type") or parameters.get("type") or "default"


def read_rope(
    parameters: Config,
    *,
    head_size: int,
    max_positions: int,
    max_context: int | None,
    may_be_partial: bool,
    interleaved: bool,
) -> ScaledRope:
    rope_type = rope_type_of(parameters)
    width = head_size
    if may_be_partial or rope_type != "default":
        width = int(head_size * parameters.get("partial_rotary_factor", 1))
    # How many positions each pair takes to turn by one radian.
    periods = parameters["rope_theta"] ** (torch.arange(0, width, 2).float() / width)
    trained = parameters.get(TRAINED_CONTEXT) or max_positions
    magnitude = 1.0

    match rope_type:
        case "default" | "dynamic":  # dynamic scaling starts only past max_positions
            frequencies = 1.0 / periods
        case "linear":
            frequencies = 1.0 / periods / parameters["factor"]
        case "proportional":  # the pairs are spread over the whole head, and only the fastest of them turn
            periods = parameters["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
            frequencies = 1.0 / periods / parameters.get("factor", 1.0)
            frequencies[width // 2 :] = 0
        case "llama3":
            frequencies = llama3_frequencies(1.0 / periods, parameters, trained)
        case "yarn":
            factor = parameters["factor"] or max_positions / trained
            frequencies = yarn_frequencies(periods, parameters, factor, width, trained)
            magnitude = parameters.get("attention_factor") or yarn_magnitude(parameters, factor)
            # People turn YaRN on by adding it to a config, and leave max_position_embeddings as it was.
            max_positions = max(max_positions, int(trained * factor))
        case "longrope":
            factor = parameters.get("factor") or max_positions / trained
            magnitude = parameters.get("attention_factor") or longrope_magnitude(factor, trained)
            # transformers switches factors as a sequence grows, which would void its cache. Here the operator chooses.
            is_long = max_context is not None and max_context > trained
            frequencies = longrope_frequencies(periods, parameters, "long_factor" if is_long else "short_factor")
            if max_context is None and max_positions > trained:
                log.info("the model's context is %d tokens; --max-context extends it up to %d", trained, max_positions)
            if not is_long:
                max_positions = min(max_positions, trained)
        case other:
            raise StartupError(f"RoPE scaling of type {other!r} is not supported")
    return ScaledRope(Rope(frequencies, magnitude, interleaved), max_positions)


def llama3_frequencies(frequencies: torch.Tensor, parameters: Config, trained: int) -> torch.Tensor:
    """Pairs that turn often within the trained context are kept, slow ones are stretched, and the rest blended."""
    turns = trained * frequencies / (2 * math.pi)
    few_turns = parameters["low_freq_factor"]
    many_turns = parameters["high_freq_factor"]
    kept = ((turns - few_turns) / (many_turns - few_turns)).clamp(0, 1)
    return torch.lerp(frequencies / parameters["factor"], frequencies, kept)


def yarn_frequencies(
    periods: torch.Tensor, parameters: Config, factor: float, width: int, trained: int
) -> torch.Tensor:
    """As Llama 3's, but the blend is linear in a pair's index (Peng et al., 2023)."""

    def pair_that_makes(turns: float) -> float:
        return width / 2 * math.log(trained / (turns * 2 * math.pi), parameters["rope_theta"])

    first = pair_that_makes(parameters.get("beta_fast") or 32)
    last = pair_that_makes(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, width - 1)
    stretched = ((torch.arange(len(periods)) - first) / (last - first or 0.001)).clamp(0, 1)
    return torch.lerp(1.0 / periods, 1.0 / (factor * periods), stretched)


def yarn_magnitude(parameters: Config, factor: float) -> float:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return magnitude(parameters["mscale"]) / magnitude(parameters["mscale_all_dim"])
    return magnitude(1)


def longrope_frequencies(periods: torch.Tensor, parameters: Config, key: str) -> torch.Tensor:
    if len(parameters[key]) != len(periods):
        raise StartupError(f"{key} in config.json has {len(parameters[key])} numbers, but RoPE needs {len(periods)}")
    return 1.0 / (torch.tensor(parameters[key], dtype=torch.float32) * periods)


def longrope_magnitude(factor: float, trained: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1), trained))
