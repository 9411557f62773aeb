"""Find a model by its name, on disk or on the hub, and refuse what cannot be served before its weights are fetched."""

import difflib
from dataclasses import dataclass
from pathlib import Path

from ..errors import StartupError
from .config import read_config
from .folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdaptedFolder, Folder, read_json, weight_names
from .hub import NotOnHub, Snapshot, open_snapshot
from .lora_config import read_lora_config
from .safetensors_file import TensorFile

OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")  # formats that are not loaded
NOT_WEIGHTS = "training_args.bin"  # transformers' Trainer leaves it beside a model


@dataclass(frozen=True)
class Source:
    """A model whose small files are here, and whose weights may still be on the hub."""

    folder: Folder
    downloads: list[tuple[Snapshot, list[str]]]  # the files that are still to come from each snapshot

    def complete(self) -> Folder:
        """Fetch the weights."""
        for snapshot, names in self.downloads:
            snapshot.download(names)
        return self.folder


def find_model(name: str) -> Folder:
    return locate(name).complete()


def locate(name: str, is_base: bool = False) -> Source:
    """`name` is a folder, a hub model or HUB_MODEL@REVISION. `is_base` says that an adapter named it."""
    folder, snapshot = open_folder(name)
    present = snapshot.names if snapshot else [path.name for path in folder.iterdir()]
    source = Source(folder, downloads=[])
    weights = weight_names(folder, on_hub=present)
    if ADAPTER_CONFIG in present:
        base_name = read_lora_config(folder).base
        holds_its_base = "config.json" in present and weights[0] in present
        if holds_its_base:
            weights.append(ADAPTER_WEIGHTS)
        elif is_base or not base_name:
            raise StartupError(f"{name} holds an adapter but no weights to apply it to")
        else:
            source = lay_over_base(name, folder, base_name)
            weights = [ADAPTER_WEIGHTS]

    if not (source.folder / "config.json").exists():
        raise missing_file(name, "config.json", present)
    read_config(source.folder)  # raises if the model is not supported
    check_weights(name, folder, weights, present)
    to_download = [file for file in weights if not (folder / file).exists()]
    if snapshot and to_download:
        source.downloads.append((snapshot, to_download))
    return source


def lay_over_base(name: str, adapter_folder: Path, base_name: str) -> Source:
    base = locate(base_name, is_base=True)
    assert isinstance(base.folder, Path)
    if read_json(base.folder / ADAPTER_CONFIG):
        raise StartupError(f"{name} is an adapter for {base_name}, which has an adapter of its own")
    return Source(AdaptedFolder(adapter_folder, base.folder), base.downloads)


def check_weights(model: str, folder: Path, weights: list[str], present: list[str]) -> None:
    for file in weights:
        if file not in present:
            raise missing_file(model, file, present)
        if (folder / file).exists():
            TensorFile(folder / file)  # raises if it is damaged


def open_folder(name: str) -> tuple[Path, Snapshot | None]:
    """The model's folder and, if that is in the hub's cache, its snapshot."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path, None
    if path.exists():
        raise StartupError(f"{name} is a file: give the folder that holds config.json and the safetensors weights")
    repository, _, revision = name.partition("@")
    can_only_be_a_path = repository.startswith((".", "/", "~")) or repository.count("/") > 1
    if can_only_be_a_path:
        raise not_found(f"{name} is neither a folder nor a hub model", path)
    try:
        snapshot = open_snapshot(repository, revision or None)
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
        return StartupError(f"{model} has {others[0]} but no {name}: only safetensors, with config.json, are loaded")
    return StartupError(f"{model} has no {name}")
