"""adapter_config.json, as PEFT writes it."""

import math
import re
from dataclasses import dataclass
from typing import Any

from ..errors import StartupError
from .folder import ADAPTER_CONFIG, Folder, read_json

# Kinds of LoRA that are more than a sum added to the base's weights.
UNSUPPORTED = [
    "alora_invocation_tokens",
    "arrow_config",
    "ensure_weight_tying",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
]
# Values of init_lora_weights. The others change the base's weights before training.
PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
DEFAULT_ALPHA = 8  # PEFT's


@dataclass(frozen=True)
class LoraConfig:
    base: str  # the base model's name, with any @revision
    alpha: float
    alpha_by_pattern: dict[str, float]  # for the modules that have their own
    is_rank_stabilized: bool

    def scale(self, module: str, rank: int) -> float:
        """What the product of a module's two factors is multiplied by."""
        divisor = math.sqrt(rank) if self.is_rank_stabilized else rank
        return self._alpha_of(module) / divisor

    def _alpha_of(self, module: str) -> float:
        for pattern, alpha in self.alpha_by_pattern.items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):  # the whole name, or its end from some dot on
                return alpha
        return self.alpha


def read_lora_config(folder: Folder) -> LoraConfig:
    config = read_json(folder / ADAPTER_CONFIG)
    if key := unsupported_key(config):
        raise StartupError(
            f"{key}: {config.get(key)} in {ADAPTER_CONFIG} is not supported:"
            " merge the adapter with PEFT's merge_and_unload, and serve the result"
        )
    name_and_revision = [config.get("base_model_name_or_path"), config.get("revision")]
    return LoraConfig(
        base="@".join(part for part in name_and_revision if part),
        alpha=config.get("lora_alpha", DEFAULT_ALPHA),
        alpha_by_pattern=config.get("alpha_pattern") or {},
        is_rank_stabilized=bool(config.get("use_rslora")),
    )


def unsupported_key(config: dict[str, Any]) -> str | None:
    if config.get("peft_type") != "LORA":
        return "peft_type"
    if config.get("init_lora_weights", True) not in PLAIN_INITIALIZATIONS:
        return "init_lora_weights"
    return next((key for key in UNSUPPORTED if config.get(key)), None)
