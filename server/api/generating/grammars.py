"""Choose the grammar that enforces a request's schemas, or say why there is none."""

import re
from dataclasses import replace
from typing import NamedTuple

from pydantic_core import to_json

from ....model.tokenizer.tokenizer import Tokenizer
from ...engine.grammar import find_fault
from ...text.form import ReplyForm
from ...text.grammar import write_grammar
from ...text.json_values import measure
from ...text.schema.detail import Detail
from ...text.schema.keywords import InvalidSchema
from ...text.schema.vocabulary import missing_characters
from ...text.syntax.calls import ID
from ..errors import ApiError
from ..limits import KIB, MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH, MAX_SCHEMA_OBJECTS
from ..request.fields import Json

FAULT_POSITION = re.compile(r"^at \d+\(\d+\): ")  # in the grammar, which the client never sees
MAX_FAULT_LENGTH = 200
MAX_LISTED_LENGTH = 60  # of the characters that a vocabulary lacks


class Grammars(NamedTuple):
    fullest: str | None  # None if the reply is free text
    fallback: str | None  # a simpler one, for the engine to use if the fullest proves too complex


class Attempt(NamedTuple):
    """A grammar that compiles, or the reason why there is none."""

    grammar: str = ""
    fault: str = ""


def check_schema_sizes(schemas: list[Json | None], param: str) -> None:
    if len(to_json(schemas)) > MAX_SCHEMA_BYTES:
        raise ApiError(f"The schemas in '{param}' are over {MAX_SCHEMA_BYTES // KIB} KiB.", param)
    list_depth, num_objects = measure(schemas)
    if num_objects > MAX_SCHEMA_OBJECTS:
        raise ApiError(f"The schemas in '{param}' hold over {MAX_SCHEMA_OBJECTS} objects.", param)
    schema_depth = list_depth - 1
    if schema_depth > MAX_SCHEMA_DEPTH:
        raise ApiError(f"A schema in '{param}' nests more than {MAX_SCHEMA_DEPTH} levels deep.", param)


def choose_grammars(form: ReplyForm, tokenizer: Tokenizer, format_param: str) -> Grammars:
    if form.is_free_text:
        return Grammars(fullest=None, fallback=None)
    check_vocabulary(form, tokenizer, format_param)
    attempt = fullest_grammar(form, tokenizer)
    if attempt.fault:
        check_each_schema(form, tokenizer, format_param)
        raise ApiError(f"The strict schemas cannot be enforced together: {attempt.fault}", "tools")
    simplest = write_grammar(form, tokenizer, Detail.ANY_JSON)
    return Grammars(fullest=attempt.grammar, fallback=None if simplest == attempt.grammar else simplest)


def fullest_grammar(form: ReplyForm, tokenizer: Tokenizer) -> Attempt:
    """Enforce less and less of the schemas that are not strict, until the grammar compiles."""
    for detail in Detail:
        try:
            grammar = write_grammar(form, tokenizer, detail) or ""
        except InvalidSchema as error:
            return Attempt(fault=in_short(str(error)))
        fault = find_fault(grammar)
        if not fault:
            return Attempt(grammar=grammar)
    return Attempt(fault=in_short(fault))


def in_short(fault: str) -> str:
    first_line = fault.splitlines()[0]
    return FAULT_POSITION.sub("", first_line)[:MAX_FAULT_LENGTH]


def check_each_schema(form: ReplyForm, tokenizer: Tokenizer, format_param: str) -> None:
    """Try the schemas one at a time, so that the error can name the one at fault."""
    if form.schema is not None:
        content_only = replace(form, tools={}, must_call=False)
        fault = fullest_grammar(content_only, tokenizer).fault
        if fault:
            raise ApiError(f"The schema in '{format_param}' cannot be enforced: {fault}", format_param)
    for name, schema in form.tools.items():
        tool_only = replace(form, schema=None, tools={name: schema})
        fault = fullest_grammar(tool_only, tokenizer).fault
        if fault:
            raise ApiError(f"The schema of the tool '{name}' cannot be enforced: {fault}", "tools")


def check_vocabulary(form: ReplyForm, tokenizer: Tokenizer, format_param: str) -> None:
    """A vocabulary with no bytes in it, such as T5's, may lack some of JSON's characters."""
    refuse_missing(missing_characters(form.schema, tokenizer.lacks), format_param)
    if form.tools:
        parts = tokenizer.split_at_controls("".join(form.tool_format.fixed_texts()).replace(ID, ""))
        call_punctuation = "".join(part for part in parts if isinstance(part, str)) + "{}"
        refuse_missing(set(filter(tokenizer.lacks, call_punctuation)), "tools")


def refuse_missing(characters: set[str], param: str) -> None:
    listed = " ".join(sorted(characters))[:MAX_LISTED_LENGTH]
    if listed:
        raise ApiError(f"This model's vocabulary has no token for {listed}, which '{param}' needs.", param)
