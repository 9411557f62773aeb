"""Find a model's chat templates, in each of the places where transformers has kept them."""

from pathlib import Path

from ...model.checkpoint.folder import MORE_TEMPLATES, Folder, read_json, read_text
from ...model.checkpoint.gguf.model import GgufModel
from ...model.checkpoint.locate import ModelFiles
from ...model.errors import StartupError
from ...model.tokenizer.files import read_tokenizer_config


def read_sources(folder: ModelFiles, replacement: Path | None = None) -> dict[str, str]:
    """The source of each template, by name: "default", and for some models others, such as "tool_use"."""
    if replacement:
        return {"default": read_replacement(replacement)}
    if isinstance(folder, GgufModel):
        return folder.templates()
    return read_jinja_files(folder) or read_from_configs(folder)


def read_replacement(path: Path) -> str:
    source = read_text(path.expanduser())
    if "{" not in source:
        raise StartupError(f"{path} is not a Jinja template")
    return source


def read_jinja_files(folder: Folder) -> dict[str, str]:
    paths = {path.stem: path for path in (folder / MORE_TEMPLATES).glob("*.jinja")}
    default = folder / "chat_template.jinja"
    if default.exists():
        paths["default"] = default
    return {name: read_text(path) for name, path in paths.items()}


def read_from_configs(folder: Folder) -> dict[str, str]:
    config = read_json(folder / "chat_template.json") | read_tokenizer_config(folder)
    templates = config.get("chat_template") or ""
    if isinstance(templates, dict):
        return templates
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return {"default": templates}
