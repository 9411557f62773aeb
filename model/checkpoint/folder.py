"""The files in a model's folder, and how the JSON ones are read."""

import json
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import StartupError

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MORE_TEMPLATES = "additional_chat_templates"  # a folder
TOKENIZER_FILES = {
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    MORE_TEMPLATES,
}


@dataclass(frozen=True)
class AdaptedFolder:
    """An adapter's folder, laid over its base model's."""

    adapter: Path
    base: Path

    def __truediv__(self, name: str) -> Path:
        """The adapter's file if it has one, or else the base's. The shape of the model is always the base's."""
        if name in TOKENIZER_FILES and has_tokenizer(self.adapter):  # two tokenizers' files must not mix
            return self.adapter / name
        if name != "config.json" and (self.adapter / name).exists():
            return self.adapter / name
        return self.base / name

    def __str__(self) -> str:
        return str(self.adapter)


Folder = Path | AdaptedFolder


def names_in(folder: Path) -> list[str]:
    """With the GGUF files one level down, where a repository keeps the parts of a large one."""
    return [str(path.relative_to(folder)) for path in [*folder.iterdir(), *folder.glob("*/*.gguf")]]


def has_tokenizer(folder: Folder) -> bool:
    return (folder / "tokenizer.json").exists() or (folder / "merges.txt").exists()


def weight_names(folder: Folder, on_hub: Container[str] = ()) -> list[str]:
    """The files that hold the weights, whether or not they are there. `on_hub` names the files that can be fetched."""
    entry = weights_entry(folder, on_hub)
    names = [entry]
    if entry.endswith(".json"):
        shards = read_json(folder / entry).get("weight_map", {}).values()
        names = sorted(set(shards)) or [WEIGHTS]  # with no index either, the usual file is the one that is missing
    if any(Path(name).name != name for name in names):
        raise StartupError(f"{folder} names a file of weights outside its folder")
    return names


def weights_entry(folder: Folder, on_hub: Container[str]) -> str:
    """The file that transformers would open first: the weights themselves, or the index of their shards."""
    if named := read_json(folder / "config.json").get("transformers_weights"):
        return str(named)
    if WEIGHTS in on_hub or (folder / WEIGHTS).exists():
        return WEIGHTS
    return WEIGHTS_INDEX


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def read_json(path: Path, kind: type = dict) -> Any:
    """The dict or list, as `kind` says, that a JSON file holds. It is empty if there is no such file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return kind()
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, kind):
        raise StartupError(f"{path} does not hold a JSON {kind.__name__}")
    return content
