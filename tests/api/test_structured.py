"""JSON output, through the SDK."""

import datetime
import enum
import json
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field

from support.servers import as_messages

SHORT = {"type": "string", "maxLength": 12}
PERSON = {"type": "object", "properties": {"name": SHORT, "happy": {"type": "boolean"}}, "required": ["name", "happy"]}


def shaped(schema, strict=True):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": strict}}


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Bird(BaseModel):
    kind: Literal["bird"]
    size: Size


class Owner(BaseModel):
    name: str = Field(max_length=10)
    born: datetime.date | None
    pets: list[Annotated[Cat | Bird, Field(discriminator="kind")]] = Field(min_length=1, max_length=2)


def test_the_sdks_parse_and_stream_helpers(smol):
    options = {"model": smol.model, "messages": as_messages("Invent a pet owner."), "response_format": Owner, "seed": 1}
    owner = smol.sdk.chat.completions.parse(**options).choices[0].message.parsed
    with smol.sdk.chat.completions.stream(**options) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == owner
    assert isinstance(owner, Owner)


@pytest.mark.parametrize("schema", [PERSON, PERSON | {"x-guidance": {"whitespace_flexible": True}}])
def test_whitespace_cannot_loop(gpt2, schema):
    choice = gpt2.chat(response_format=shaped(schema), logit_bias={"220": 100}, max_tokens=100).choices[0]
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), PERSON)


def test_json_object(smol):
    choice = smol.chat("Give Tom's age, 4, as JSON.", response_format={"type": "json_object"}, temperature=0).choices[0]
    assert isinstance(json.loads(choice.message.content), dict)


def test_forced_tokens_are_scored_and_cut_like_any_others(smol):
    options = {"response_format": shaped(PERSON), "seed": 3}
    plain, scored = smol.chat(**options), smol.chat(**options, logprobs=True)
    text, entries = plain.choices[0].message.content, scored.choices[0].logprobs.content
    assert "".join(entry.token for entry in entries) == scored.choices[0].message.content == text
    assert len(entries) == plain.usage.completion_tokens
    assert all(entry.logprob < 0 for entry in entries)
    for limit in range(len(entries) + 1):
        for logprobs in (False, True):
            cut = smol.chat(**options, max_tokens=limit, logprobs=logprobs).choices[0]
            assert cut.message.content == "".join(entry.token for entry in entries[:limit])
            assert cut.finish_reason == ("stop" if limit == len(entries) else "length")


@pytest.mark.parametrize("value", [{"a": [1, "<|im_end|>橶"]}, 7])
def test_a_reply_that_is_wholly_forced(smol, value):
    choice = smol.chat(response_format=shaped({"const": value})).choices[0]
    assert (json.loads(choice.message.content), choice.finish_reason) == (value, "stop")


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else SHORT


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "https://example.invalid/schema"}, "cannot be enforced"),
        ({"type": "string", "minLength": 5, "maxLength": 2}, "cannot be enforced"),
        ({"type": "wizard"}, "cannot be enforced"),
        (nested(60), "levels deep"),
        ({"enum": list(range(100_000))}, "KiB"),
        ({"properties": {f"key{index}": {} for index in range(4000)}}, "objects"),
        (None, "no schema"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_that_cannot_be_enforced_is_refused(gpt2, schema, reason):
    with pytest.raises(openai.BadRequestError, match=reason) as caught:
        gpt2.chat(response_format=shaped(schema), stream=True)
    assert caught.value.param == "response_format"


def test_the_longest_chain_of_references_and_a_loop_of_them_harm_nothing(gpt2):
    links = {f"{index}": {"anyOf": [{"$ref": f"#/$defs/{index + 1}"}]} for index in range(990)}
    chain = {"$defs": links | {"990": {"const": 1}}, "$ref": "#/$defs/0"}
    assert gpt2.chat(response_format=shaped(chain)).choices[0].message.content == "1"
    with pytest.raises(openai.BadRequestError):
        gpt2.chat(response_format=shaped({"$ref": "#"}))


def random_schema(generator, depth=0):
    pick, low = generator.choice, generator.randrange(-50, 50)
    if depth == 0 or (depth < 3 and generator.random() < 0.15):
        names = generator.sample(
            ["name", "age", "tags", "née", "the end", 'a"b', "items", "id"], generator.randint(1, 3)
        )
        properties = {name: random_schema(generator, depth + 1) for name in names}
        schema = {"type": "object", "properties": properties, "required": names[pick([0, 0, 1]) :]}
        return schema | pick([{}, {"additionalProperties": False}])
    if depth < 3 and generator.random() < 0.3:
        inner = random_schema(generator, depth + 1)
        array = {"type": "array", "items": inner, "minItems": pick([0, 1]), "maxItems": pick([1, 3])}
        return pick([array, array, {"anyOf": [inner, {"type": "null"}]}])
    return pick(
        [
            {"type": "string", "minLength": pick([0, 2]), "maxLength": pick([3, 10, 30])},
            {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
            {"type": "string", "format": pick(["date", "uuid", "ipv4"])},
            {"type": pick(["integer", "number", "boolean", ["integer", "null"]])},
            {"type": pick(["integer", "number"]), "minimum": low, "maximum": low + 40},
            {"enum": ["red", "green", 3, None]},
            {"$ref": "#/$defs/person"},
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("strict", [True, False])
def test_two_hundred_schemas_end_and_validate(smol, strict):
    def ends(seed):
        schema = random_schema(random.Random(seed)) | {"$defs": {"person": PERSON}}
        options = {"response_format": shaped(schema, strict), "temperature": 1, "seed": seed, "max_tokens": 400}
        choice = smol.chat("Make up an example, as JSON.", **options).choices[0]
        if choice.finish_reason == "stop":
            jsonschema.validate(json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker())
        return choice.finish_reason == "stop"

    with ThreadPoolExecutor(16) as pool:
        ended = sum(pool.map(ends, range(200)))
    print(f"{ended} of 200 ended")
    assert ended >= 190


def test_keys_come_in_any_order_unless_strict(smol):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
    prompt = 'Copy this exactly: {"b": 2, "a": 1}'
    reply = smol.chat(prompt, response_format=shaped(schema, strict=False), temperature=0)
    assert reply.choices[0].message.content == '{"b": 2, "a": 1}'


@pytest.mark.parametrize("schema", [{"type": "wizard"}, {"$ref": "#"}], ids=str)
def test_an_invalid_schema_is_refused_even_if_not_strict(gpt2, schema):
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        gpt2.chat(response_format=shaped(schema, strict=False))


def test_a_schema_that_fails_only_in_the_engine_is_refused_before_any_header(gpt2):
    with pytest.raises(openai.BadRequestError):
        gpt2.chat(response_format=shaped({"$ref": "#"}), stream=True)
