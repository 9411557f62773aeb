"""What a model's folder says about its text: the tokenizer, the template, and how to sample and stop."""

from pathlib import Path
from typing import Any

from redpoll.model.files import read_json
from redpoll.model.tokenizer import Tokenizer
from redpoll.server.text.template import ChatTemplate

SAMPLING_DEFAULTS = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"]


class TextProfile:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = tokenizer = Tokenizer(folder)
        self.template = ChatTemplate(folder, tokenizer)
        generation, config = read_json(folder / "generation_config.json"), read_json(folder / "config.json")

        def tokens(name: str) -> list[int]:
            given = [tokenizer.id_of(name), generation.get(f"{name}_id"), config.get(f"{name}_id")]
            flat = [token for each in given for token in (each if isinstance(each, list) else [each])]
            return [token for token in flat if isinstance(token, int) and 0 <= token < len(tokenizer.token_bytes)]

        self.end_tokens = frozenset(tokens("eos_token"))
        self.empty_prompt = (tokens("bos_token") or tokens("eos_token") or [0])[:1]
        self.defaults: dict[str, Any] = {
            name: generation[name] for name in SAMPLING_DEFAULTS if generation.get(name) is not None
        }
        if generation.get("do_sample") is False:
            self.defaults["temperature"] = 0.0
