"""Choose one model among the GGUF files of a repository or folder, by a tag such as Q4_K_M."""

import logging
import re

from ...errors import StartupError
from .split import PART_SUFFIX, part_names

log = logging.getLogger("redpoll.hub")

DEFAULT_TAGS = ("Q4_K_M", "Q4_0", "Q8_0")  # the first is what llama.cpp and Ollama take
COMPANIONS = re.compile(r"(^|[-_.])mmproj|(^|[-_.])imatrix(_[a-z]+)?\.gguf$")  # vision towers, and quantizers' notes


def model_files(names: list[str]) -> list[str]:
    """One name for each model: its file, or the first of its parts if it is only there in parts."""
    by_stem: dict[str, str] = {}
    for name in sorted(names):
        file_name = name.rpartition("/")[2].lower()
        if file_name.endswith(".gguf") and not COMPANIONS.search(file_name):
            whole = PART_SUFFIX.sub(".gguf", name)
            if name == whole or whole not in by_stem:
                by_stem[whole] = name
    return [part_names(name)[0] for name in by_stem.values()]


def has_only_gguf(names: list[str]) -> bool:
    """Such a repository may have a config.json too."""
    return bool(model_files(names)) and not any(name.endswith(".safetensors") for name in names)


def choose_files(model: str, names: list[str], tag: str | None) -> list[str]:
    """The chosen file, or all its parts. A tag is a part of a file's name, or all of it."""
    files = model_files(names)
    if not files:
        raise StartupError(f"{model} has no GGUF files for the tag {tag} to choose from")
    matches = matching(files, tag) if tag else matching_default(files)
    if len(matches) != 1:
        problem = f"has no GGUF file for {tag}" if tag and not matches else "has several GGUF files"
        raise StartupError(
            f"{model} {problem}: put a colon after it, and the tag or name of one of {', '.join(matches or files)}"
        )
    if not tag and len(files) > 1:
        log.info("serving %s; %s:TAG chooses another file", matches[0], model)
    return part_names(matches[0])


def matching(files: list[str], tag: str) -> list[str]:
    if tag in files:
        return [tag]
    # Q4_K is not Q4_K_M, and F16 is not BF16.
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])", re.IGNORECASE)
    return [name for name in files if pattern.search(name)]


def matching_default(files: list[str]) -> list[str]:
    for tag in DEFAULT_TAGS:
        if matches := matching(files, tag):
            return matches
    return files
