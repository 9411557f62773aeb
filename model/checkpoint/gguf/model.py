"""A GGUF model: what its header says in place of a folder's small files."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..pooling import Pooling
from .families import family_named
from .header import StoredTensor
from .metadata import Metadata
from .ollama import in_standard_form
from .plain_form import in_plain_form
from .settings import Config, Settings
from .split import read_whole

# From the keys under general.sampling to generation_config.json's.
SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
UNSUPPORTED_SAMPLERS = ("mirostat", "xtc_probability")  # each is off at 0
SAMPLING_DETAILS = ("sequence", "penalty_last_n")  # passed on, for the banner to name
ROTATED_WEIGHTS = "prism.hadamard.version"  # nothing else tells such a file from a plain one
SUPPRESSED_TOKENS = "tokenizer.ggml.suppress_tokens"


@dataclass(frozen=True, eq=False)
class GgufModel:
    """It holds no open file, so the engine is sent it and need not parse the header again."""

    path: Path
    architecture: str
    config: Config  # as config.json would be
    metadata: Metadata
    tensors: dict[str, StoredTensor]

    @staticmethod
    def open(path: Path) -> GgufModel:
        header = in_standard_form(read_whole(path))
        metadata = header.metadata
        if metadata.text("general.type", "model") != "model":
            raise metadata.unsupported("general.type", ": serve a whole model")
        if ROTATED_WEIGHTS in metadata:
            raise metadata.unsupported(ROTATED_WEIGHTS, ": its weights are stored rotated")
        architecture = metadata.text("general.architecture")
        family = family_named(architecture, str(path))
        header = in_plain_form(header, architecture)
        settings = Settings(header, architecture)
        config = family.read_config(settings)
        settings.refuse_the_rest()
        return GgufModel(path, architecture, config, metadata, header.tensors)

    def __str__(self) -> str:
        return str(self.path)

    def templates(self) -> dict[str, str]:
        """The source of each chat template, by name."""
        named = self.metadata.under("tokenizer.chat_template")
        templates = {name: named.text(name) for name in named.names()}
        return {"default": self.metadata.text("tokenizer.chat_template", "")} | templates

    def generation_config(self) -> dict[str, Any]:
        sampling = self.metadata.under("general.sampling")
        for key in UNSUPPORTED_SAMPLERS:
            if sampling.number(key, 0):
                raise sampling.unsupported(key)
        config = {name: sampling.get(key) for key, name in SAMPLING_KEYS.items() if key in sampling}
        config |= {sampling.prefix + key: True for key in SAMPLING_DETAILS if key in sampling}
        if SUPPRESSED_TOKENS in self.metadata:
            config["suppress_tokens"] = self.metadata.array(SUPPRESSED_TOKENS).tolist()
        return config

    def pooling(self) -> Pooling:
        return Pooling(is_mean=self.config["pooling_mode"] == "mean", normalizes=self.config["normalizes"])
