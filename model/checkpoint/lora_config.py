"""adapter_config.json, as PEFT writes it."""

import math
import re
from dataclasses import dataclass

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
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base's weights first


@dataclass(frozen=True)
class LoraConfig:
    base: str  # its name, with any revision
    alpha: float
    alpha_by_pattern: dict[str, float]
    is_rank_stabilized: bool

    def scale(self, module: str, rank: int) -> float:
        matching = (alpha for each, alpha in self.alpha_by_pattern.items() if re.fullmatch(rf"(.*\.)?({each})", module))
        return next(matching, self.alpha) / (math.sqrt(rank) if self.is_rank_stabilized else rank)


def read_lora_config(folder: Folder) -> LoraConfig:
    config = read_json(folder / ADAPTER_CONFIG)
    refused = [key for key in UNSUPPORTED if config.get(key)]
    if config.get("peft_type") != "LORA":
        refused = ["peft_type"]
    elif config.get("init_lora_weights", True) not in PLAIN_STARTS:
        refused = ["init_lora_weights"]
    if refused:
        raise StartupError(
            f"{refused[0]}: {config.get(refused[0])} in {ADAPTER_CONFIG} is not supported:"
            " merge the adapter with PEFT's merge_and_unload, and serve the result"
        )
    return LoraConfig(
        base="@".join(filter(None, [config.get("base_model_name_or_path"), config.get("revision")])),
        alpha=config.get("lora_alpha", 8),
        alpha_by_pattern=config.get("alpha_pattern") or {},
        is_rank_stabilized=bool(config.get("use_rslora")),
    )
