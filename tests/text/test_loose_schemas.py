"""Schemas that are not strict: jsonschema is the oracle for what their grammars allow."""

import json
import random

import jsonschema
import numpy as np
import pytest

from redpoll.model.tokenizer.tokenizer import Tokenizer
from redpoll.server.api.generating.grammars import choose_grammars
from redpoll.server.engine.grammar import GrammarCompiler
from redpoll.server.text.form import ReplyForm
from support.families import byte_level, chat_model

INTEGER, FLAG = {"type": "integer"}, {"type": "boolean"}
PAIR = {"properties": {"a": INTEGER, "b": INTEGER}}
TREE = {"type": "object", "properties": {"id": INTEGER, "kids": {"type": "array", "items": {"$ref": "#"}}}}
MANY = {"properties": {f"k{index}": FLAG for index in range(70)}}
CAT = {"allOf": [{"$ref": "#"}, {"properties": {"lives": INTEGER}}]}
INHERITING = {"properties": {"name": FLAG}, "oneOf": [{"$ref": "#/$defs/cat"}], "$defs": {"cat": CAT}}
LINK = {"type": "object", "properties": {"next": {"$ref": "#/$defs/link"}}}
EXTENDING = {"allOf": [{"$ref": "#/$defs/link"}, {"properties": {"next": {"$ref": "#"}}}], "$defs": {"link": LINK}}
EVERY = dict.fromkeys(MANY["properties"], True)


@pytest.fixture(scope="module")
def start():
    folder = chat_model("schemas", byte_level(), "")
    tokenizer, compiler = Tokenizer(folder), GrammarCompiler(Tokenizer(folder), 301)

    def start(schema):
        return compiler.start(*choose_grammars(ReplyForm(schema=schema), tokenizer, "schema"))

    start.tokenizer = tokenizer
    return start


def allows(start, schema, value):
    matcher = start(schema).matcher
    return (
        matcher.consume_tokens(start.tokenizer.encode(json.dumps(value, ensure_ascii=False))) and matcher.is_accepting()
    )


@pytest.mark.parametrize(
    ("schema", "allowed", "barred"),
    [
        (PAIR, [{"b": 2, "a": 1}, {"b": 2}, {}], [{"c": 1}, {"a": "1"}]),
        (PAIR | {"required": ["a"]}, [{"b": 2, "a": 1}], [{"b": 2}, {}]),
        (PAIR | {"additionalProperties": FLAG}, [{"c": True, "b": 2, "ab": False}], [{"a": True}, {"c": 1}]),
        (
            PAIR | {"minProperties": 1, "maxProperties": 1, "additionalProperties": False},
            [{"b": 1}],
            [{}, {"b": 2, "a": 1}],
        ),
        (TREE, [{"kids": [{"kids": [], "id": 2}], "id": 1}], [{"kids": [1]}]),
        ({"allOf": [PAIR, {"properties": {"a": {"minimum": 3}, "c": FLAG}}]}, [{"c": True, "a": 3}], [{"a": 2}]),
        (PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}], [{}]),
        (
            {"$defs": {"p": PAIR | {"$anchor": "p"}}, "anyOf": [{"$ref": "#p"}, {"type": "null"}]},
            [None, {"b": 2, "a": 1}],
            [3],
        ),
        (
            {"type": "array", "prefixItems": [PAIR, FLAG], "items": False, "minItems": 1},
            [[{"b": 2, "a": 1}]],
            [[], [{}, True, 1]],
        ),
        ({"type": "array", "items": INTEGER, "uniqueItems": True, "maxItems": 2}, [[1, 2], []], [[1, 2, 3], ["1"]]),
        ({"type": "string", "format": "path", "maxLength": 2}, ["/a"], ["/ab", 1]),
        ({"type": "string", "pattern": "^(?!(a|b))[a-z]+$"}, ["cd"], ["c1"]),
        ({"type": "string", "pattern": r"^(a)\1$", "maxLength": 2}, ["aa"], ["aaa"]),
        (
            {"type": "object", "propertyNames": {"enum": ["x"]}, "additionalProperties": PAIR},
            [{"x": {"b": 2, "a": 1}}],
            [{"y": {}}],
        ),
        ({"type": "object", "patternProperties": {"^n": INTEGER}}, [{"n1": 1}], [{"n1": "1"}]),
        ({"type": "integer", "not": {"const": 3}}, [2], ["2"]),
        ({"properties": {"a": {"$ref": "https://example.invalid/a"}, "b": False}}, [{"a": [1]}], [{"b": 1}]),
        ({"properties": {'é"\\\n': {"enum": [1, {"a": 1}]}}}, [{'é"\\\n': {"a": 1}}], [{'é"\\\n': 2}]),
        (
            {"allOf": [{"anyOf": [{"required": [key]} for key in keys]} for keys in ("ab", "cd")], "type": "object"},
            [{"c": 1, "a": 1}],
            [{"a": 1}],
        ),
        (
            {"properties": dict.fromkeys("abc", FLAG), "required": ["a"], "maxProperties": 2},
            [{"c": True, "a": True}],
            [{"b": True, "c": True}],
        ),
        (
            {"type": "object", "patternProperties": {"^n": INTEGER}, "additionalProperties": FLAG},
            [{"n": 1, "a": True}],
            [{"n": True}],
        ),
        ({"type": "object", "anyOf": [PAIR, {"type": "null"}]}, [{"b": 1}], [{"c": 1}, None]),
        ({"allOf": [PAIR | {"additionalProperties": FLAG}, {"properties": {"c": {}}}]}, [{"c": True}], [{"c": 1}]),
        ({"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "b$"}]}, ["ab"], ["a", "b"]),
        (
            {
                "$id": "https://example.invalid/",
                "$defs": {"a": PAIR | {"$id": "a.json"}},
                "$ref": "https://example.invalid/a.json",
            },
            [{"b": 2, "a": 1}],
            [1],
        ),
        (INHERITING, [{"lives": 9, "name": True}], [{"lives": True}, 1]),
        (EXTENDING, [{"next": {"next": {}}}], [{"next": {"next": 1}}]),
        (MANY, [{"k69": True, "k60": True, "k1": True, "k0": True}], [{"k70": True}]),
        (MANY | {"required": list(EVERY)}, [{"k52": True, "k9": True} | EVERY], [dict(list(EVERY.items())[:-1])]),
    ],
    ids=lambda value: str(value)[:60],
)
def test_what_a_grammar_allows(start, schema, allowed, barred):
    for value in allowed:
        if "example.invalid" not in str(schema) and schema is not INHERITING:  # jsonschema would fetch, or recurse
            jsonschema.validate(value, schema)
        assert allows(start, schema, value), value
    assert not [value for value in barred if allows(start, schema, value)]


def random_schema(generator, depth=0):
    pick = generator.choice
    if depth < 3 and generator.random() < 0.5:
        properties = {name: random_schema(generator, depth + 1) for name in generator.sample("abcd", pick([1, 3]))}
        schema = {"type": "object", "properties": properties, "required": list(properties)[: pick([0, 1, 3])]}
        return pick([schema, schema | {"additionalProperties": FLAG}, {"allOf": [schema]}])
    if depth < 3 and generator.random() < 0.4:
        first, second = (random_schema(generator, depth + 1) for _ in range(2))
        array = {"type": "array", "items": first, "minItems": pick([0, 1, 2]), "maxItems": pick([2, 3])}
        return pick([array, array | {"prefixItems": [second] * pick([1, 3, 4])}, {"anyOf": [first, second]}])
    return pick([FLAG, {"type": ["integer", "null"], "minimum": 0, "maximum": 20}, {"enum": ["a", 1]}, {"const": []}])


def shuffled(value, generator):
    if isinstance(value, dict):
        return {key: shuffled(value[key], generator) for key in generator.sample(list(value), len(value))}
    return [shuffled(each, generator) for each in value] if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(200))
def test_whatever_is_drawn_is_valid_and_is_allowed_in_any_order(start, seed):
    generator = random.Random(seed)
    schema = random_schema(generator)
    constraint, favourites = start(schema), start.tokenizer.encode('""abcd}')
    tokens = constraint.advance(None)
    while not constraint.is_complete:
        allowed = np.unpackbits(constraint.masks[0].view(np.uint8), bitorder="little").nonzero()[0].tolist()
        liked = [each for each in favourites if each in allowed and generator.random() < 0.7]
        token = generator.choice(liked or allowed)
        tokens += [token, *constraint.advance(token)]
        assert len(tokens) < 100_000
    value = json.loads(start.tokenizer.decode([token for token in tokens if token != 2]))
    jsonschema.validate(value, schema)
    assert allows(start, schema, shuffled(value, generator))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "minItems": 1000, "items": {"const": "word " * 20}},
        {"$ref": "#/$defs/a", "minItems": 1000.0, "$defs": {"a": {"type": "array", "items": {"const": "word " * 20}}}},
        {
            "type": "object",
            "minProperties": 500,
            "propertyNames": {"const": "a" * 500},
            "additionalProperties": {"const": 1},
        },
        {"type": "string", "pattern": "^(a{300}){300}$"},
        {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]},
        {
            "$ref": "#/$defs/0",
            "$defs": {
                f"{at}": {
                    "type": "array",
                    "prefixItems": [{"$ref": f"#/$defs/{at + 1}"}] * 2,
                    "minItems": 2,
                    "maxItems": 2,
                }
                for at in range(16)
            }
            | {"16": {"const": 1}},
        },
    ],
    ids=["items", "apart", "keys", "pattern", "endless", "doubling"],
)
def test_a_long_forced_run_is_never_worked_out_at_once(start, schema):
    constraint = start(schema)
    assert len(constraint.advance(None)) < 100
    assert constraint.masks[0].any()


def test_a_grammar_that_proves_too_complex_gives_way_to_plain_json(start):
    constraint = start({"properties": dict.fromkeys(map(str, range(9000)), True)})
    tokens = constraint.advance(None)
    for token in start.tokenizer.encode('{"17": 1}')[len(tokens) :]:
        assert constraint.advance(token) == []
    assert constraint.is_complete
