"""Find a model by its name, on disk or on the hub, and refuse what cannot be served before its weights are fetched."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import StartupError
from .config import read_config
from .folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdaptedFolder, Folder, names_in, read_json, weight_names
from .gguf.choice import choose_files, has_only_gguf
from .gguf.header import is_gguf
from .gguf.model import GgufModel
from .hub import NotOnHub, Snapshot, open_snapshot
from .lora_config import read_lora_config
from .safetensors_file import TensorFile

OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".onnx", ".h5", ".msgpack")  # formats that are not loaded
NOT_WEIGHTS = "training_args.bin"  # transformers' Trainer leaves it beside a model
TAG = re.compile(r":([^:@]+)")  # before or after any @REVISION

ModelFiles = Folder | GgufModel
Downloads = list[tuple[Snapshot, list[str]]]  # the files that are still to come from each snapshot


@dataclass(frozen=True)
class Source:
    """A model whose small files are here, and whose weights may still be on the hub."""

    folder: ModelFiles
    downloads: Downloads

    def complete(self) -> ModelFiles:
        """Fetch the weights."""
        for snapshot, names in self.downloads:
            snapshot.download(names)
        return self.folder


def find_model(name: str) -> ModelFiles:
    return locate(name).complete()


def locate(name: str) -> Source:
    """`name` is a GGUF file, a folder, a hub model or HUB_MODEL@REVISION. A :TAG chooses among GGUF files."""
    path = Path(name).expanduser()
    if is_gguf(path) or (path.suffix == ".gguf" and path.is_file()):
        return Source(GgufModel.open(path), downloads=[])
    name, tag = (name, None) if path.exists() else split_tag(name)
    folder, snapshot = open_folder(name, with_side_files=not tag)
    present = snapshot.names if snapshot else names_in(folder)
    if not tag and not has_only_gguf(present):
        return Source(*locate_safetensors(name, folder, snapshot))
    files = choose_files(name, present, tag)
    if snapshot:  # now, because the config and the tokenizer are inside
        snapshot.download(files)
    return Source(GgufModel.open(folder / files[0]), downloads=[])


def split_tag(name: str) -> tuple[str, str | None]:
    match = TAG.search(name)
    return (name.replace(match[0], "", 1), match[1]) if match else (name, None)


def locate_safetensors(
    name: str, folder: Path, snapshot: Snapshot | None, is_base: bool = False
) -> tuple[Folder, Downloads]:
    """`is_base` says that an adapter named it."""
    present = snapshot.names if snapshot else names_in(folder)
    files: Folder = folder
    downloads: Downloads = []
    weights = weight_names(folder, on_hub=present)
    if ADAPTER_CONFIG in present:
        base_name = read_lora_config(folder).base
        holds_its_base = "config.json" in present and weights[0] in present
        if holds_its_base:
            weights.append(ADAPTER_WEIGHTS)
        elif is_base or not base_name:
            raise StartupError(f"{name} holds an adapter but no weights to apply it to")
        else:
            files, downloads = lay_over_base(name, folder, base_name)
            weights = [ADAPTER_WEIGHTS]

    if not (files / "config.json").exists():
        raise missing_file(name, "config.json", present)
    read_config(files)  # raises if the model is not supported
    check_weights(name, folder, weights, present)
    to_download = [file for file in weights if not (folder / file).exists()]
    if snapshot and to_download:
        downloads.append((snapshot, to_download))
    return files, downloads


def lay_over_base(name: str, adapter_folder: Path, base_name: str) -> tuple[Folder, Downloads]:
    base, downloads = locate_safetensors(base_name, *open_folder(base_name), is_base=True)
    assert isinstance(base, Path)
    if read_json(base / ADAPTER_CONFIG):
        raise StartupError(f"{name} is an adapter for {base_name}, which has an adapter of its own")
    return AdaptedFolder(adapter_folder, base), downloads


def check_weights(model: str, folder: Path, weights: list[str], present: list[str]) -> None:
    for file in weights:
        if file not in present:
            raise missing_file(model, file, present)
        if (folder / file).exists():
            TensorFile(folder / file)  # raises if it is damaged


def open_folder(name: str, with_side_files: bool = True) -> tuple[Path, Snapshot | None]:
    """The model's folder and, if that is in the hub's cache, its snapshot."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path, None
    if path.exists():
        raise StartupError(f"{name} is a file, but not a GGUF one: for safetensors, give the folder with config.json")
    repository, _, revision = name.partition("@")
    if repository.endswith(".gguf"):
        raise StartupError(f"there is no file {name}; one on the hub is named as ORG/REPO:TAG or ORG/REPO:FILE")
    can_only_be_a_path = repository.startswith((".", "/", "~")) or repository.count("/") > 1
    if can_only_be_a_path:
        raise not_found(f"{name} is neither a folder nor a hub model", path)
    try:
        snapshot = open_snapshot(repository, revision or None, with_side_files)
    except NotOnHub as reason:
        raise not_found(f"{name} is not a folder, and {reason}", path) from None
    return snapshot.folder, snapshot


def not_found(problem: str, path: Path) -> StartupError:
    """It suggests a model's folder beside `path`, if one has a similar name."""
    siblings = [config.parent.name for config in path.parent.glob("*/*config.json")]
    if similar := difflib.get_close_matches(path.name, siblings, n=1):
        return StartupError(f"{problem}; did you mean {path.parent / similar[0]}?")
    return StartupError(problem)


def missing_file(model: str, name: str, present: list[str]) -> StartupError:
    others = [file for file in present if file.endswith(OTHER_WEIGHTS) and file != NOT_WEIGHTS]
    if others:
        return StartupError(f"{model} has {others[0]} but no {name}: only safetensors and GGUF files are loaded")
    return StartupError(f"{model} has no {name}")
