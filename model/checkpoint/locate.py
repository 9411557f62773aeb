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

OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")


@dataclass(frozen=True)
class Source:
    """A model whose small files are here, and whose weights may still be on the hub."""

    folder: Folder
    downloads: list[tuple[Snapshot, list[str]]]

    def complete(self) -> Folder:
        for snapshot, names in self.downloads:
            snapshot.download(names)
        return self.folder


def find_model(name: str) -> Folder:
    return locate(name).complete()


def locate(name: str, is_base: bool = False) -> Source:
    """`name` is a folder, a hub model or HUB_MODEL@REVISION."""
    folder, snapshot = open_folder(name)
    present = snapshot.names if snapshot else [path.name for path in folder.iterdir()]
    source, weights = Source(folder, []), weight_names(folder, present)
    if ADAPTER_CONFIG in present:
        adapter = read_lora_config(folder)
        if "config.json" not in present or weights[0] not in present:
            if is_base or not adapter.base:
                raise StartupError(f"{name} holds an adapter but no weights to apply it to")
            base = locate(adapter.base, is_base=True)
            assert isinstance(base.folder, Path)
            if read_json(base.folder / ADAPTER_CONFIG):
                raise StartupError(f"{name} is an adapter for {adapter.base}, which has an adapter of its own")
            source, weights = Source(AdaptedFolder(folder, base.folder), base.downloads), []
        weights.append(ADAPTER_WEIGHTS)
    if not (source.folder / "config.json").exists():
        raise missing_file(name, "config.json", present)
    read_config(source.folder)
    for each in weights:
        if each not in present:
            raise missing_file(name, each, present)
        if (folder / each).exists():
            TensorFile(folder / each)  # raises if it is damaged
    if snapshot and (pending := [each for each in weights if not (folder / each).exists()]):
        source.downloads.append((snapshot, pending))
    return source


def open_folder(name: str) -> tuple[Path, Snapshot | None]:
    path = Path(name).expanduser()
    if path.is_dir():
        return path, None
    if path.exists():
        raise StartupError(f"{name} is a file: give the folder that holds config.json and the safetensors weights")
    repository, _, revision = name.partition("@")
    problem = f"{name} is neither a folder nor a hub model"
    if not repository.startswith((".", "/", "~")) and repository.count("/") < 2:
        try:
            snapshot = open_snapshot(repository, revision or None)
            return snapshot.folder, snapshot
        except NotOnHub as reason:
            problem = f"{name} is not a folder, and {reason}"
    siblings = [each.parent.name for each in path.parent.glob("*/*config.json")]
    similar = difflib.get_close_matches(path.name, siblings, 1)
    raise StartupError(f"{problem}; did you mean {path.parent / similar[0]}?" if similar else problem)


def missing_file(model: str, name: str, present: list[str]) -> StartupError:
    if others := [each for each in present if each.endswith(OTHER_WEIGHTS) and each != "training_args.bin"]:
        return StartupError(f"{model} has {others[0]} but no {name}: only safetensors, with config.json, are loaded")
    return StartupError(f"{model} has no {name}")
