"""What a model's files say about its text: the tokenizer, the template, and how to sample and stop."""

from functools import cached_property
from pathlib import Path

from ...model.checkpoint.folder import read_json
from ...model.checkpoint.gguf.model import GgufModel
from ...model.checkpoint.locate import ModelFiles
from ...model.checkpoint.pooling import Pooling, read_pooling
from ...model.errors import StartupError
from ...model.tokenizer.tokenizer import Tokenizer
from .generation_config import GenerationConfig
from .template import ChatTemplate
from .template_files import read_sources
from .tool_prompts import GENERIC_MARKERS


class TextProfile:
    def __init__(self, folder: ModelFiles, chat_template: Path | None = None) -> None:
        self.folder = folder
        sources = read_sources(folder, chat_template)
        has_encoder = model_type_of(folder) == "t5"
        self.tokenizer = Tokenizer(folder, templates="".join([*sources.values(), GENERIC_MARKERS]))
        self.template = ChatTemplate(sources, self.tokenizer, has_turns=not has_encoder)

        start_tokens = self.tokenizer.ids_of("bos_token")
        end_tokens = self.tokenizer.ids_of("eos_token")
        self.end_tokens = frozenset(end_tokens)
        self.empty_prompt = (start_tokens or end_tokens or [0])[:1]  # a model needs a token to start from

        if generates(folder):
            self.pooling = Pooling()
            self.generation = GenerationConfig.read(folder)
        else:
            self.pooling = folder.pooling() if isinstance(folder, GgufModel) else read_pooling(folder)
            self.generation = GenerationConfig.model_construct()
        self.defaults = self.generation.sampling_defaults(has_encoder)

    @cached_property
    def bounds(self) -> list[int]:
        """The tokens that open and close an encoder's text."""
        return self.tokenizer.encode("", add_special_tokens=True)


def read_texts(folders: list[ModelFiles], chat_template: Path | None) -> list[TextProfile]:
    """A profile for each folder. `chat_template` is for the first model that generates."""
    first = next((index for index, folder in enumerate(folders) if generates(folder)), None)
    if chat_template and first is None:
        raise StartupError("--chat-template needs a model that generates text")
    profiles = []
    for index, folder in enumerate(folders):
        replacement = chat_template if index == first else None
        profiles.append(TextProfile(folder, replacement))
    return profiles


def generates(folder: ModelFiles) -> bool:
    """Whether the model writes text, where the others embed or rerank."""
    return model_type_of(folder) != "bert"


def model_type_of(folder: ModelFiles) -> str | None:
    config = folder.config if isinstance(folder, GgufModel) else read_json(folder / "config.json")
    return config.get("model_type")
