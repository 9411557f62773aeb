"""What a model's folder says about its text: the tokenizer, the template, and how to sample and stop."""

from functools import cached_property
from pathlib import Path
from typing import Any

from redpoll.model.files import read_json, read_pooling
from redpoll.model.tokenizer import Tokenizer
from redpoll.server.text.template import ChatTemplate

SAMPLING_DEFAULTS = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"]


class TextProfile:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tokenizer = tokenizer = Tokenizer(folder)
        self.template = ChatTemplate(folder, tokenizer)
        self.pooling = read_pooling(folder)
        self.end_tokens = frozenset(tokenizer.ids_of("eos_token"))
        self.empty_prompt = (tokenizer.ids_of("bos_token") or tokenizer.ids_of("eos_token") or [0])[:1]
        generation = read_json(folder / "generation_config.json")
        self.defaults: dict[str, Any] = {
            name: generation[name] for name in SAMPLING_DEFAULTS if generation.get(name) is not None
        }
        if generation.get("do_sample") is False:
            self.defaults["temperature"] = 0.0

    @cached_property
    def bounds(self) -> list[int]:
        """The tokens that open and close an encoder's text."""
        return self.tokenizer.encode("", add_special_tokens=True)
