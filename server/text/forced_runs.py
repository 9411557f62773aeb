"""Bound the characters in a row that a schema can leave no choice in."""

import json
import math
import re
from typing import Any, NamedTuple

from .json_schema import References, as_list, subschemas
from .tools import Json


class Run(NamedTuple):
    """The two are kept apart, because one part of a schema may ask for repeats of what another part spells."""

    text: float
    repeats: float


NOTHING, ENDLESS = Run(0, 1), Run(math.inf, 1)


def longest_forced_run(root: Json) -> float:
    """Infinite if the schema recurses."""
    references = References(root)
    num_required = sum(len(as_list(part.get("required"))) for part in subschemas(root))
    known: dict[int, Run] = {}

    def runs_of(schemas: Any) -> list[Run]:
        return list(map(run_of, schemas.values() if isinstance(schemas, dict) else as_list(schemas)))

    def run_of(schema: Any) -> Run:
        if not isinstance(schema, dict):
            return all_of(runs_of(schema))
        if id(schema) not in known:
            known[id(schema)] = ENDLESS  # until it is known
            known[id(schema)] = all_of([own_run(schema), *inner_runs(schema)])
        return known[id(schema)]

    def inner_runs(schema: Json) -> list[Run]:
        runs = [all_of(runs_of(schema.get(key))) for key in ("properties", "prefixItems", "allOf")]
        runs += [any_of(runs_of(schema.get(key))) for key in ("anyOf", "oneOf")]
        runs += [run_of(schema.get(key)) for key in ("items", "additionalItems", "propertyNames")]
        others = [run_of(schema.get(key)) for key in ("additionalProperties", "unevaluatedProperties")]
        others += runs_of(schema.get("patternProperties"))
        runs += [Run(each.text * (1 + num_required), each.repeats) for each in others]
        if "$ref" in schema:
            target = references.resolve(schema["$ref"])
            runs.append(ENDLESS if target is None else run_of(target))
        return runs

    try:
        return math.prod(run_of(root))
    except RecursionError:
        return math.inf


def own_run(schema: Json) -> Run:
    def least(key: str) -> float:
        return min(max(schema[key], 1), 2**32) if isinstance(schema.get(key), int | float) else 1

    def keys(key: str) -> list[str]:
        return list(schema[key]) if isinstance(schema.get(key), dict) else []

    text: float = max(len(json.dumps(each)) for each in [schema.get("const"), *as_list(schema.get("enum"))])
    text += len(json.dumps([keys("properties"), schema.get("required")])) + least("minLength")
    for pattern in [str(schema.get("pattern", "")), *keys("patternProperties")]:
        text += len(pattern) * math.prod(max(float(count), 1) for count in re.findall(r"\{\s*([0-9]+)", pattern))
    return Run(text, float(least("minItems") * least("minProperties")))


def all_of(runs: list[Run]) -> Run:
    return Run(sum(each.text for each in runs), math.prod(each.repeats for each in runs))


def any_of(runs: list[Run]) -> Run:
    return Run(*map(max, zip(NOTHING, *runs, strict=True)))
