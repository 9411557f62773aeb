"""Find a model's folder, on disk or on the hub, and read the JSON files in it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from redpoll.model.architectures import architecture_of
from redpoll.model.errors import StartupError

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
POOLING = "1_Pooling/config.json"
DOWNLOADED = ["*.json", "model*.safetensors", "merges.txt", "chat_template.jinja"]  # at the top, and in 1_Pooling


def find_model(name: str) -> Path:
    """Return the folder of a local or hub model. The network is used only if the cache lacks it."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    def snapshot(cached: bool) -> Path:
        return Path(
            snapshot_download(name, allow_patterns=DOWNLOADED, ignore_patterns="[!1]*/*", local_files_only=cached)
        )

    try:
        try:
            if is_complete(folder := snapshot(cached=True)):
                return folder
        except errors.LocalEntryNotFoundError:
            pass
        architecture_of(read_json(Path(hf_hub_download(name, "config.json"))))  # before gigabytes of weights
        return snapshot(cached=False)
    except errors.GatedRepoError:
        raise StartupError(f"{name} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartupError(f"{name} is neither a folder nor a hub model (a private one needs HF_TOKEN)") from None
    except OSError as error:
        reason = str(error).strip().splitlines()[0]
        raise StartupError(f"{name} is not a folder, and could not be downloaded: {reason}") from None


def is_complete(folder: Path) -> bool:
    """An interrupted download, or another program's, may have left only some of the files."""
    has_tokenizer = (folder / "tokenizer.json").exists() or (folder / "merges.txt").exists()
    names = ["config.json"] + [POOLING] * (folder / "modules.json").exists()
    return has_tokenizer and all(path.exists() for path in [*(folder / name for name in names), *weight_files(folder)])


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    names = sorted(set(read_json(folder / WEIGHTS_INDEX).get("weight_map", {}).values())) or [WEIGHTS]
    if any(Path(name).name != name for name in names):
        raise StartupError(f"{folder / WEIGHTS_INDEX} names a shard outside its folder")
    return [folder / name for name in names]


class Pooling(NamedTuple):
    is_mean: bool  # else the first token's
    normalizes: bool
    max_tokens: int | None
    lowers_case: bool


def read_pooling(folder: Path) -> Pooling:
    """How sentence-transformers makes one vector of a text. With none of its files, it takes the mean."""
    modules = [module["type"].rpartition(".")[2] for module in read_json(folder / "modules.json", list)]
    pooling, limits = read_json(folder / POOLING), read_json(folder / "sentence_bert_config.json")
    modes = [key.split("_", 2)[2] for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    mode = "+".join(modes) or str(pooling.get("pooling_mode", "mean"))
    unknown = [each for each in modules if each not in ("Transformer", "Pooling", "Normalize")]
    if unknown or mode not in ("mean", "mean_tokens", "cls", "cls_token"):
        raise StartupError(f"sentence-transformers' {unknown[0] if unknown else mode + ' pooling'} is not supported")
    longest = limits.get("max_seq_length") or read_json(folder / "tokenizer_config.json").get("model_max_length")
    return Pooling(mode.startswith("mean"), "Normalize" in modules, longest, bool(limits.get("do_lower_case")))


def read_json(path: Path, kind: type = dict) -> Any:
    """Return the object in a JSON file, or an empty one if there is no such file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return kind()
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, kind):
        raise StartupError(f"{path} does not hold a JSON {kind.__name__}")
    return content
