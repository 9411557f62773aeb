"""Models on the Hugging Face hub, kept in its usual cache. Other programs leave parts of snapshots there too.

huggingface_hub is imported within each function, so that a model in a local folder loads without it.
"""

import glob
import logging
from dataclasses import dataclass
from pathlib import Path

from ..errors import StartupError
from .folder import ADAPTER_CONFIG, MORE_TEMPLATES, TOKENIZER_FILES, names_in, read_json
from .gguf.choice import has_only_gguf
from .pooling import module_paths

log = logging.getLogger("redpoll.hub")

# Patterns for all the files that are read, but for the weights.
SIDE_FILES = [
    "config.json",
    "generation_config.json",
    "*.safetensors.index.json",
    ADAPTER_CONFIG,
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*Pooling/config.json",
    *sorted(TOKENIZER_FILES),
    f"{MORE_TEMPLATES}/*.jinja",
]
# A star matches slashes too, so those patterns would also fetch from the folders of a model's other variants.
OTHER_FOLDERS = ["*/*.index.json", "*/*/*"]
NO_SUCH_MODEL_STATUSES = (401, 403, 404)  # the hub does not tell a private model from one that does not exist


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository. Its side files are in `folder`."""

    repository: str
    folder: Path
    names: list[str]  # of the commit's files, downloaded or not

    def download(self, names: list[str]) -> None:
        """Fetch those of the files that are not in the cache yet."""
        patterns = [glob.escape(name) for name in names if not (self.folder / name).exists()]
        if not patterns:
            return
        from huggingface_hub import snapshot_download

        commit = self.folder.name
        try:
            snapshot_download(self.repository, revision=commit, allow_patterns=patterns)
        except OSError as error:
            raise StartupError(f"{patterns[0]} of {self.repository} is not cached, and {reason_of(error)}") from None


class NotOnHub(Exception):
    """The message says why, to follow "it is not a folder, and"."""


def open_snapshot(repository: str, revision: str | None, with_side_files: bool = True) -> Snapshot:
    """A GGUF file needs no side files."""
    from huggingface_hub import errors

    try:
        folder = fetch_side_files(repository, revision, SIDE_FILES if with_side_files else [])
    except errors.IncompleteSnapshotError as error:
        missing = ", ".join(missing_side_files(repository, revision, Path(error.snapshot_path)))
        raise StartupError(f"the cached copy of {repository} lacks {missing}, and the hub cannot be reached") from None
    except errors.GatedRepoError:
        raise StartupError(f"{repository} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{repository} has no revision {revision}") from None
    except (errors.HFValidationError, OSError) as error:
        raise NotOnHub(reason_of(error)) from None
    names = cached_listing(repository, revision)
    if not names:
        names = names_in(folder)
        if with_side_files and not has_only_gguf(names):
            check_unlisted(repository, folder)
    return Snapshot(repository, folder, names)


def fetch_side_files(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """The network is used unless the cache has the commit's list of files, and every side file in that list."""
    from huggingface_hub import errors, snapshot_download

    def fetch(offline: bool) -> Path:
        folder = snapshot_download(
            repository,
            revision=revision,
            local_files_only=offline,
            allow_patterns=patterns,
            ignore_patterns=OTHER_FOLDERS,
        )
        return Path(folder)

    try:
        return fetch(offline=bool(cached_listing(repository, revision)))
    except errors.LocalEntryNotFoundError:
        if not cached_listing(repository, revision):  # so it was the network that failed
            raise
        return fetch(offline=False)


def cached_listing(repository: str, revision: str | None) -> list[str]:
    """The names of all the commit's files, or none if the cache does not have that list."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return [file.path for file in get_cached_repo_tree(repository, revision=revision)]
    except errors.CachedRepoTreeNotFoundError:
        return []


def missing_side_files(repository: str, revision: str | None, folder: Path) -> list[str]:
    from huggingface_hub.utils import filter_repo_objects

    names = cached_listing(repository, revision)
    side_files = filter_repo_objects(names, allow_patterns=SIDE_FILES, ignore_patterns=OTHER_FOLDERS)
    return [name for name in side_files if not (folder / name).exists()]


def check_unlisted(repository: str, folder: Path) -> None:
    """Refuse a snapshot that may lack a file which would change the model's answers, or warn if that is unlikely.

    With no list of files, all that is known is which ones another program fetched, or was told are not there.
    """
    from huggingface_hub import try_to_load_from_cache

    def never_asked_for(names: list[str]) -> str:
        unknown = [name for name in names if try_to_load_from_cache(repository, name, revision=folder.name) is None]
        return ", ".join(unknown)

    likely, unlikely = possible_side_files(folder)
    if missing := never_asked_for(likely):
        raise StartupError(
            f"the cached copy of {repository} may be missing {missing}, and the hub cannot be reached:"
            f" start once with a connection, or serve {folder} to take it as it is"
        )
    if missing := never_asked_for(unlikely):
        log.warning("the hub cannot be reached, and the cached copy of %s may be missing %s", repository, missing)


def possible_side_files(folder: Path) -> tuple[list[str], list[str]]:
    """The side files that a model of this kind is likely to have, and those that it might."""
    likely = ["config.json", "tokenizer_config.json"]
    unlikely = [ADAPTER_CONFIG]
    if read_json(folder / "config.json").get("model_type") == "bert":
        likely.append("modules.json")
    else:
        likely.append("generation_config.json")
        if read_json(folder / "tokenizer_config.json").get("chat_template"):
            unlikely.append("chat_template.jinja")
        else:
            likely.append("chat_template.jinja")
        unlikely.append(MORE_TEMPLATES)
    if modules := module_paths(folder):
        likely += ["sentence_bert_config.json", "config_sentence_transformers.json"]
        likely += [f"{path}/config.json" for name, path in modules.items() if name.endswith("Pooling")]
    return likely, unlikely


def reason_of(error: BaseException) -> str:
    """The library blames the connection for most failures, and keeps the real one as the cause."""
    from huggingface_hub import constants, errors

    cause = error.__cause__ or error
    response = getattr(cause, "response", None)
    status = getattr(response, "status_code", None)
    if status in NO_SUCH_MODEL_STATUSES or isinstance(error, errors.HFValidationError):
        return "the hub has no such model or revision (a private one needs HF_TOKEN)"
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE forbids a download"
    message = str(cause).strip() or type(cause).__name__
    return f"the download failed: {message.splitlines()[0]}"
