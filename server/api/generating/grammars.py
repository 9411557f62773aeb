"""Choose the grammar that enforces a request's schemas, or say why there is none."""

import re
from dataclasses import replace

from pydantic_core import to_json

from ....model.tokenizer.tokenizer import Tokenizer
from ...engine.grammar import find_fault
from ...text.form import ReplyForm
from ...text.grammar import write_grammar
from ...text.json_schema import InvalidSchema, measure, missing_characters
from ...text.loose_schema import Detail
from ..errors import ApiError
from ..limits import MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH, MAX_SCHEMA_OBJECTS
from ..request.fields import Json


def check_sizes(schemas: list[Json | None], param: str) -> None:
    if len(to_json(schemas)) > MAX_SCHEMA_BYTES:
        raise ApiError(f"The schemas in '{param}' are over {MAX_SCHEMA_BYTES >> 10} KiB.", param)
    depth, count = measure(schemas)
    if count > MAX_SCHEMA_OBJECTS:
        raise ApiError(f"The schemas in '{param}' hold over {MAX_SCHEMA_OBJECTS} objects.", param)
    if depth - 1 > MAX_SCHEMA_DEPTH:
        raise ApiError(f"A schema in '{param}' nests more than {MAX_SCHEMA_DEPTH} levels deep.", param)


def choose_grammars(form: ReplyForm, tokenizer: Tokenizer, format_param: str) -> tuple[str | None, str | None]:
    """The fullest grammar that compiles, and a simple one for the engine to fall back on."""
    if form.schema is None and not form.tools:
        return None, None
    check_vocabulary(form, tokenizer, format_param)
    grammar, fault = fullest_grammar(form, tokenizer)
    if not fault:
        fallback = write_grammar(form, tokenizer, Detail.ANY_JSON)
        return grammar, None if fallback == grammar else fallback
    if form.schema is not None and (own := fullest_grammar(replace(form, tools={}, must_call=False), tokenizer)[1]):
        raise ApiError(f"The schema in '{format_param}' cannot be enforced: {own}", format_param)
    for name, schema in form.tools.items():
        if own := fullest_grammar(replace(form, schema=None, tools={name: schema}), tokenizer)[1]:
            raise ApiError(f"The schema of the tool '{name}' cannot be enforced: {own}", "tools")
    raise ApiError(f"The strict schemas cannot be enforced together: {fault}", "tools")


def fullest_grammar(form: ReplyForm, tokenizer: Tokenizer) -> tuple[str, str]:
    """It comes with its fault, if even the simplest has one."""
    for detail in Detail:
        try:
            grammar = write_grammar(form, tokenizer, detail) or ""
        except InvalidSchema as error:
            return "", str(error)
        if not (fault := find_fault(grammar)):
            return grammar, ""
    return "", re.sub(r"^at \d+\(\d+\): ", "", fault.splitlines()[0])[:200]


def check_vocabulary(form: ReplyForm, tokenizer: Tokenizer, format_param: str) -> None:
    """A vocabulary with no bytes in it, such as T5's, may lack some of JSON's characters."""
    calls = form.tool_format.middle + "{}" if form.tools else ""
    for param, characters in [
        (format_param, missing_characters(form.schema, tokenizer.lacks)),
        ("tools", set(filter(tokenizer.lacks, calls))),
    ]:
        if missing := " ".join(sorted(characters))[:60]:
            raise ApiError(f"This model's vocabulary has no token for {missing}, which '{param}' needs.", param)
