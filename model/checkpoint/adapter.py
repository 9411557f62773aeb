"""A PEFT LoRA adapter, merged into each weight as it is read."""

import re
from collections import defaultdict
from collections.abc import Container

import torch

from ..errors import StartupError
from .folder import ADAPTER_WEIGHTS, Folder
from .lora_config import read_lora_config
from .safetensors_file import TensorFile

FACTOR = re.compile(r"(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.weight)?")
ROOTS = ["transformer.", "model.", "bert."]  # a checkpoint may be saved with its root or without


class Adapter:
    def __init__(self, folder: Folder, base_names: Container[str]) -> None:
        self.config, self.file = read_lora_config(folder), TensorFile(folder / ADAPTER_WEIGHTS)
        # By the base's name for a tensor: the key of its replacement, or its module and the keys of its factors.
        self.replacements: dict[str, str] = {}
        self.modules: dict[str, str] = {}
        self.factors: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for key in self.file.shapes:
            name = key.removeprefix("base_model.model.")
            if match := FACTOR.fullmatch(name):
                target = find_target(f"{match[1]}.weight", base_names)
                self.modules[target] = match[1]
                self.factors[target][match[2]] = key
            else:  # a module that was trained whole, or a bias
                self.replacements[find_target(name.replace(".base_layer.", "."), base_names)] = key

    def changes(self, name: str) -> bool:
        return name in self.factors or name in self.replacements

    def merge(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """`weight` is [output, input], or a table of embeddings."""
        if name not in self.factors:
            return weight
        factors = {kind.removeprefix("lora_"): self.file.read(key).float() for kind, key in self.factors[name].items()}
        is_table = "embedding_A" in factors
        down, up = (factors.get("embedding_" * is_table + side) for side in "AB")
        weight = weight.T if is_table else weight
        if down is None or up is None or (len(up), *down.shape) != (len(weight), up.shape[1], weight.shape[1]):
            raise StartupError(f"the adapter's factors do not fit {name}: it may be for another base model")
        merged = torch.addmm(weight.float(), up, down, alpha=self.config.scale(self.modules[name], len(down)))
        if "magnitude_vector" in factors:  # DoRA
            merged *= (factors["magnitude_vector"].flatten() / merged.norm(dim=1))[:, None]
        return merged.T if is_table else merged


def find_target(name: str, base_names: Container[str]) -> str:
    for spelling in [name, *(name.removeprefix(root) for root in ROOTS), *(root + name for root in ROOTS)]:
        if spelling in base_names:
            return spelling
    raise StartupError(f"the adapter has {name}, which its base model lacks")
