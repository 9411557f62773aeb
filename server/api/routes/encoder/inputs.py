"""Tokenize an encoder's inputs, and truncate or refuse those that are too long."""

from typing import ClassVar, TypeVar

from pydantic import Field

from ...limits import MAX_INPUTS
from ...request.fields import Schema, Unsupported
from ...request.foreign_fields import UNSUPPORTED_IN_ENCODING
from ...served import ServedModel, Tokenized

TextOrTokens = TypeVar("TextOrTokens", str, list[int])

INPUT_LIST = Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)
SHORTEST_TRUNCATION = 4  # a pair's three special tokens, and one of text


class EncoderFields(Schema):
    unsupported: ClassVar[Unsupported] = UNSUPPORTED_IN_ENCODING

    model: str | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # vLLM's; -1 stands for the model's limit
    truncate: bool | None = None

    def truncation_length(self, model: ServedModel) -> int | None:
        """The most tokens that an input keeps, or None if a long one is to be refused."""
        if self.truncate_prompt_tokens == -1:
            return model.max_context
        if self.truncate_prompt_tokens:
            return max(min(self.truncate_prompt_tokens, model.max_context), SHORTEST_TRUNCATION)
        truncates = model.truncates if self.truncate is None else self.truncate
        return model.max_context if truncates else None


def encode_text(model: ServedModel, text: str) -> Tokenized:
    """Tokenize with no special tokens. Of a very long text, only the end that truncation would keep is read."""

    def encode_part(num_characters: int) -> list[int]:
        part = truncate(model, text, num_characters)
        if model.text.pooling.lowers_case:
            part = part.lower()
        return model.text.tokenizer.encode_text(part)

    return model.encode_bounded(len(text), encode_part)


def truncate(model: ServedModel, items: TextOrTokens, length: int | None) -> TextOrTokens:
    """Keep at most `length` items, dropping the rest from the side that the tokenizer's config names."""
    if length is None:
        return items
    if model.text.tokenizer.config.get("truncation_side") == "left":
        return items[max(len(items) - length, 0) :]
    return items[:length]


def check_length(model: ServedModel, tokens: list[int], was_cut_unasked: bool, subject: str, param: str) -> None:
    """Refuse an input that is past the context, or whose text was too long to read. The error calls it `subject`."""
    if len(tokens) > model.max_context:
        size = f"{len(tokens)} tokens or more"
    elif was_cut_unasked:
        size = f"over {model.max_characters} characters"
    else:
        return
    remedy = "set 'truncate', or start the server with --truncate, to cut it"
    raise model.too_long(f"{subject} has {size}; {remedy}", param)
