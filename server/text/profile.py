"""What a model's folder says about its text: the tokenizer, the template, and how to sample and stop."""

from functools import cached_property
from pathlib import Path

from ...model.checkpoint.folder import Folder, read_json
from ...model.checkpoint.pooling import Pooling, read_pooling
from ...model.errors import StartupError
from ...model.tokenizer.tokenizer import Tokenizer
from .generation_config import GenerationConfig
from .template import ChatTemplate, read_sources
from .tools import GENERIC_MARKERS


class TextProfile:
    def __init__(self, folder: Folder, chat_template: Path | None = None) -> None:
        self.folder = folder
        sources, has_encoder = read_sources(folder, chat_template), model_type_of(folder) == "t5"
        self.tokenizer = tokenizer = Tokenizer(folder, "".join([*sources.values(), GENERIC_MARKERS]))
        self.template = ChatTemplate(sources, tokenizer, has_turns=not has_encoder)
        self.pooling = Pooling() if generates(folder) else read_pooling(folder)
        self.end_tokens = frozenset(tokenizer.ids_of("eos_token"))
        self.empty_prompt = (tokenizer.ids_of("bos_token") or tokenizer.ids_of("eos_token") or [0])[:1]
        self.generation = GenerationConfig.read(folder) if generates(folder) else GenerationConfig.model_construct()
        self.defaults = self.generation.sampling_defaults(has_encoder)

    @cached_property
    def bounds(self) -> list[int]:
        """The tokens that open and close an encoder's text."""
        return self.tokenizer.encode("", add_special_tokens=True)


def read_texts(folders: list[Folder], chat_template: Path | None) -> list[TextProfile]:
    """`chat_template` is for the first model that generates."""
    first = next((index for index, folder in enumerate(folders) if generates(folder)), None)
    if chat_template and first is None:
        raise StartupError("--chat-template needs a model that generates text")
    return [TextProfile(folder, chat_template if index == first else None) for index, folder in enumerate(folders)]


def generates(folder: Folder) -> bool:
    return model_type_of(folder) != "bert"


def model_type_of(folder: Folder) -> str | None:
    return read_json(folder / "config.json").get("model_type")
