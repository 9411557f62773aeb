"""A PEFT LoRA adapter, merged into each weight as it is read."""

import re
from collections import defaultdict
from collections.abc import Container

import torch

from ..errors import StartupError
from .folder import ADAPTER_WEIGHTS, Folder
from .lora_config import read_lora_config
from .names import current_name
from .safetensors_file import TensorFile

PEFT_PREFIX = "base_model.model."
# The name of one of a module's LoRA tensors, such as h.0.attn.c_attn.lora_A.weight.
FACTOR_NAME = re.compile(r"(?P<module>.+)\.lora_(?P<factor>A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
VISION_PARTS = {"vision_tower", "multi_modal_projector"}  # which are never read
ROOTS = ["transformer.", "model.", "bert."]  # a checkpoint may be saved with its root or without


class Adapter:
    """A "name" is a tensor's in the base model, and a "key" is a tensor's in the adapter's file."""

    def __init__(self, folder: Folder, base_names: Container[str]) -> None:
        self.config = read_lora_config(folder)
        self.file = TensorFile(folder / ADAPTER_WEIGHTS)
        # Each of these is by name.
        self.replacements: dict[str, str] = {}  # the key of a tensor that was trained whole, such as a bias
        self.factors: defaultdict[str, dict[str, str]] = defaultdict(dict)  # the key of each factor: A, B and so on
        self.modules: dict[str, str] = {}  # what the adapter's config calls the module that has those factors
        for key in self.file.shapes:
            path = key.removeprefix(PEFT_PREFIX)
            if not VISION_PARTS.isdisjoint(path.split(".")):
                continue
            if match := FACTOR_NAME.fullmatch(path):
                name = find_target(f"{match['module']}.weight", base_names)
                self.factors[name][match["factor"]] = key
                self.modules[name] = match["module"]
            else:
                name = find_target(path.replace(".base_layer.", "."), base_names)
                self.replacements[name] = key

    def changes(self, name: str) -> bool:
        return name in self.factors or name in self.replacements

    def merge(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """`weight` is [output, input], or a table of embeddings, which is [input, output]."""
        if name not in self.factors:
            return weight
        if "embedding_A" in self.factors[name]:
            return self._add_product(name, weight.T, down_factor="embedding_A", up_factor="embedding_B").T
        return self._add_product(name, weight, down_factor="A", up_factor="B")

    def _add_product(self, name: str, weight: torch.Tensor, down_factor: str, up_factor: str) -> torch.Tensor:
        """weight + scale * up @ down, in float32."""
        factors = {factor: self.file.read(key).float() for factor, key in self.factors[name].items()}
        down = factors.get(down_factor)  # [rank, input]
        up = factors.get(up_factor)  # [output, rank]
        if down is None or up is None or not factors_fit(weight, down=down, up=up):
            raise StartupError(f"the adapter's factors do not fit {name}: it may be for another base model")
        scale = self.config.scale(self.modules[name], rank=len(down))
        merged = torch.addmm(weight.float(), up, down, alpha=scale)
        if "magnitude_vector" in factors:  # DoRA also learns the length of each row
            row_scales = factors["magnitude_vector"].flatten() / merged.norm(dim=1)
            merged *= row_scales[:, None]
        return merged


def factors_fit(weight: torch.Tensor, down: torch.Tensor, up: torch.Tensor) -> bool:
    rank = up.shape[1]
    return len(up) == len(weight) and down.shape == (rank, weight.shape[1])


def find_target(name: str, base_names: Container[str]) -> str:
    """The base model's own spelling of a tensor's name."""
    without_root = [name.removeprefix(root) for root in ROOTS]
    with_root = [root + name for root in ROOTS]
    for spelling in [name, current_name(name), *without_root, *with_root]:
        if spelling in base_names:
            return spelling
    raise StartupError(f"the adapter has {name}, which its base model lacks")
