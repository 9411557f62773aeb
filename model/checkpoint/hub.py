"""Models on the Hugging Face hub, kept in its usual cache. Other programs leave parts of snapshots there too."""

import glob
import logging
from dataclasses import dataclass
from pathlib import Path

from ..errors import StartupError
from .folder import ADAPTER_CONFIG, MORE_TEMPLATES, TOKENIZER_FILES, read_json
from .pooling import module_paths

log = logging.getLogger("redpoll.hub")

# All that is read but the weights.
SIDE_FILES = [
    *("config.json", "generation_config.json", "*.safetensors.index.json", ADAPTER_CONFIG),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "*Pooling/config.json"),
    *sorted(TOKENIZER_FILES),
    f"{MORE_TEMPLATES}/*.jinja",
]
OTHER_FOLDERS = ["*/*.index.json", "*/*/*"]  # a pattern's star matches slashes too


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository. Its side files are in `folder`."""

    repository: str
    folder: Path
    names: list[str]  # of the commit's files, downloaded or not

    def download(self, names: list[str]) -> None:
        if missing := [glob.escape(name) for name in names if not (self.folder / name).exists()]:
            from huggingface_hub import snapshot_download

            try:
                snapshot_download(self.repository, revision=self.folder.name, allow_patterns=missing)
            except OSError as error:
                raise StartupError(f"{missing[0]} of {self.repository} is not cached, and {reason_of(error)}") from None


class NotOnHub(Exception):
    """The message says why, to follow "it is not a folder, and"."""


def open_snapshot(repository: str, revision: str | None) -> Snapshot:
    """The network is used unless the cache has the commit's list of files, and every side file in that list."""
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download, utils

    def side_files(offline: bool) -> Path:
        patterns = {"allow_patterns": SIDE_FILES, "ignore_patterns": OTHER_FOLDERS}
        return Path(snapshot_download(repository, revision=revision, local_files_only=offline, **patterns))  # type: ignore[call-overload]

    def listing() -> list[str]:
        try:
            return [file.path for file in get_cached_repo_tree(repository, revision=revision)]
        except errors.CachedRepoTreeNotFoundError:
            return []

    try:
        try:
            folder = side_files(offline=bool(listing()))
        except errors.LocalEntryNotFoundError:
            if not listing():
                raise
            folder = side_files(offline=False)
    except errors.IncompleteSnapshotError as error:
        wanted = utils.filter_repo_objects(listing(), allow_patterns=SIDE_FILES, ignore_patterns=OTHER_FOLDERS)
        missing = ", ".join(name for name in wanted if not Path(error.snapshot_path, name).exists())
        raise StartupError(f"the cached copy of {repository} lacks {missing}, and the hub cannot be reached") from None
    except errors.GatedRepoError:
        raise StartupError(f"{repository} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{repository} has no revision {revision}") from None
    except (errors.HFValidationError, OSError) as error:
        raise NotOnHub(reason_of(error)) from None
    if not (names := listing()):
        check_unlisted(repository, folder)
    return Snapshot(repository, folder, names or [path.name for path in folder.iterdir()])


def check_unlisted(repository: str, folder: Path) -> None:
    """With no list of files, all that is known is which ones another program fetched, or was told are not there."""
    from huggingface_hub import try_to_load_from_cache

    needed = ["config.json", "tokenizer_config.json"]
    rare = [ADAPTER_CONFIG]
    if read_json(folder / "config.json").get("model_type") == "bert":
        needed.append("modules.json")
    else:
        needed.append("generation_config.json")
        has_template = read_json(folder / "tokenizer_config.json").get("chat_template")
        (rare if has_template else needed).append("chat_template.jinja")
        rare.append(MORE_TEMPLATES)
    if modules := module_paths(folder):
        needed += ["sentence_bert_config.json", "config_sentence_transformers.json"]
        needed += [f"{path}/config.json" for name, path in modules.items() if name.endswith("Pooling")]

    def unknown(names: list[str]) -> list[str]:
        return [name for name in names if try_to_load_from_cache(repository, name, revision=folder.name) is None]

    if missing := unknown(needed):
        raise StartupError(
            f"the cached copy of {repository} may be missing {', '.join(missing)}, and the hub cannot be reached:"
            f" start once with a connection, or serve {folder} to take it as it is"
        )
    if missing := unknown(rare):
        log.warning(
            "the hub cannot be reached, and the cached copy of %s may be missing %s", repository, ", ".join(missing)
        )


def reason_of(error: BaseException) -> str:
    """The library blames the connection for most failures, and keeps the real one as the cause."""
    from huggingface_hub import constants, errors

    cause = error.__cause__ or error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return "the hub has no such model or revision (a private one needs HF_TOKEN)"
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE forbids a download"
    return "the download failed: " + (str(cause).strip() or type(cause).__name__).splitlines()[0]
