"""generation_config.json: each key that transformers acts on is used, refused, or named in the banner."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, ValidationError

from ...model.checkpoint.folder import read_json
from ...model.checkpoint.gguf.model import GgufModel
from ...model.checkpoint.locate import ModelFiles
from ...model.errors import StartupError
from ..engine.protocol import Bans

SAMPLING_DEFAULTS = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"]

# In the three tables below, each key comes with the value at which it does nothing.
# These steer a search among whole replies, such as beam search. The model is served without them.
NOT_APPLIED: dict[str, Any] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0,
    "length_penalty": 1,
    "early_stopping": False,
    "penalty_alpha": 0,
    "dola_layers": None,
    "force_words_ids": [],
    "num_return_sequences": 1,
    "max_time": None,
    "forced_eos_token_id": None,  # it replaces the last token of a reply that is cut off
    # A GGUF file's order of samplers, and its window for the repetition penalty.
    "general.sampling.sequence": None,
    "general.sampling.penalty_last_n": None,
}
# These change the odds of each token, so the model would not be itself without them.
REFUSED = {
    "sequence_bias": [],
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "token_healing": False,
    "watermarking_config": None,
}
REFUSED_IF_SAMPLING = {"typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0}


def listed(stops: Any) -> Any:
    return [stops] if isinstance(stops, str) else stops


class GenerationConfig(BaseModel):
    """The fields are the keys that are used. Any others are kept, to be checked against the tables above."""

    model_config = ConfigDict(extra="allow")

    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    max_new_tokens: int | None = Field(None, ge=1)
    max_length: int | None = None
    min_new_tokens: int = 0
    min_length: int = 0
    stop_strings: Annotated[list[str], BeforeValidator(listed)] = []
    no_repeat_ngram_size: NonNegativeInt = 0
    bad_words_ids: list[Annotated[list[NonNegativeInt], Field(min_length=1)]] = []
    suppress_tokens: list[NonNegativeInt] = []
    begin_suppress_tokens: list[NonNegativeInt] = []
    forced_bos_token_id: NonNegativeInt | None = None

    @staticmethod
    def read(folder: ModelFiles) -> GenerationConfig:
        if isinstance(folder, GgufModel):
            return GenerationConfig.checked(folder.generation_config(), folder.path)
        path = folder / "generation_config.json"
        if not path.exists():  # older models keep these keys in config.json
            path = folder / "config.json"
        settings = {key: value for key, value in read_json(path).items() if value is not None}
        return GenerationConfig.checked(settings, path)

    @staticmethod
    def checked(settings: dict[str, Any], path: Path) -> GenerationConfig:
        try:
            config = GenerationConfig(**settings)
        except ValidationError as error:
            problem = error.errors()[0]
            raise StartupError(f"{problem['loc'][0]} in {path}: {problem['msg']}") from None
        refused = config._keys_in_effect(REFUSED | REFUSED_IF_SAMPLING if config.do_sample else REFUSED)
        if refused:
            raise StartupError(f"{refused[0]} in {path} is not supported: serve a copy of the model without that key")
        return config

    def sampling_defaults(self, has_encoder: bool) -> dict[str, Any]:
        """Unless `do_sample` says otherwise, a decoder samples, as OpenAI's do, and an encoder-decoder is greedy."""
        defaults = self.model_dump(include=set(SAMPLING_DEFAULTS), exclude_none=True)
        is_greedy = has_encoder if self.do_sample is None else not self.do_sample
        if is_greedy:
            defaults["temperature"] = 0.0
        return defaults

    def bans(self, length: int) -> Bans | None:
        """What the model must not write, or None if nothing. `length` is how many tokens the decoder starts from."""
        bad_words = [tuple(tokens) for tokens in self.bad_words_ids]
        bad_tokens = [(token,) for token in self.suppress_tokens]
        bans = Bans(
            sequences=tuple(bad_words + bad_tokens),
            at_start=tuple(self.begin_suppress_tokens),
            forced_first=self.forced_bos_token_id if length == 1 else None,
            repeated_ngram_size=self.no_repeat_ngram_size,
            min_tokens=self.min_new_tokens or max(self.min_length - length, 0),
        )
        return None if bans == Bans() else bans

    def not_applied(self, context: int) -> list[str]:
        """The keys that would change a reply in transformers, and do not here."""
        keys = self._keys_in_effect(NOT_APPLIED)
        is_shorter_than_context = self.max_length is not None and self.max_length < context
        if is_shorter_than_context and not self.max_new_tokens:  # which overrides it
            keys.append("max_length")
        return keys

    def _keys_in_effect(self, neutral_values: dict[str, Any]) -> list[str]:
        """Those of a table's keys that the file sets to another value."""
        others = self.model_extra or {}
        return [key for key, value in others.items() if value != neutral_values.get(key, value)]
