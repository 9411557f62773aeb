"""generation_config.json: each key that transformers acts on is used, refused, or named in the banner."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, ValidationError

from ...model.checkpoint.folder import Folder, read_json
from ...model.errors import StartupError
from ..engine.protocol import Bans

SAMPLING_DEFAULTS = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"]
# Each of these keys comes with the value at which it does nothing.
SEARCH: dict[str, Any] = {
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
}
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


class GenerationConfig(BaseModel):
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
    stop_strings: Annotated[list[str], BeforeValidator(lambda stops: [stops] if isinstance(stops, str) else stops)] = []
    no_repeat_ngram_size: NonNegativeInt = 0
    bad_words_ids: list[Annotated[list[NonNegativeInt], Field(min_length=1)]] = []
    suppress_tokens: list[NonNegativeInt] = []
    begin_suppress_tokens: list[NonNegativeInt] = []
    forced_bos_token_id: NonNegativeInt | None = None

    @staticmethod
    def read(folder: Folder) -> GenerationConfig:
        """Older models keep these keys in config.json."""
        path = folder / "generation_config.json"
        path = path if path.exists() else folder / "config.json"
        try:
            config = GenerationConfig(**{key: value for key, value in read_json(path).items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            raise StartupError(f"{problem['loc'][0]} in {path}: {problem['msg']}") from None
        if keys := config._in_effect(REFUSED | (REFUSED_IF_SAMPLING if config.do_sample else {})):
            raise StartupError(f"{keys[0]} in {path} is not supported: serve a copy of the model without that key")
        return config

    def sampling_defaults(self, has_encoder: bool) -> dict[str, Any]:
        """A decoder samples unless it says not to, as OpenAI's do. An encoder-decoder is greedy unless it says so."""
        defaults = self.model_dump(include=set(SAMPLING_DEFAULTS), exclude_none=True)
        samples = not has_encoder if self.do_sample is None else self.do_sample
        return defaults if samples else defaults | {"temperature": 0.0}

    def bans(self, length: int) -> Bans | None:
        """`length` is how many tokens the decoder starts from."""
        bans = Bans(
            sequences=(*map(tuple, self.bad_words_ids), *((token,) for token in self.suppress_tokens)),
            at_start=tuple(self.begin_suppress_tokens),
            forced_first=self.forced_bos_token_id if length == 1 else None,
            repeated_ngram_size=self.no_repeat_ngram_size,
            min_tokens=self.min_new_tokens or max(self.min_length - length, 0),
        )
        return None if bans == Bans() else bans

    def not_applied(self, context: int) -> list[str]:
        is_capped = self.max_length is not None and self.max_length < context and not self.max_new_tokens
        return self._in_effect(SEARCH) + ["max_length"] * is_capped

    def _in_effect(self, neutral: dict[str, Any]) -> list[str]:
        return [key for key, value in (self.model_extra or {}).items() if value != neutral.get(key, value)]
