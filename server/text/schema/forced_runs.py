"""An upper bound on a schema's longest forced run: the characters in a row in which the model has no choice."""

import json
import math
import re
from typing import Any, NamedTuple

from ..json_values import Json, as_dict, as_list
from .keywords import subschemas
from .references import References

MAX_COUNT = 2**32  # a larger integer might not fit a float
QUANTIFIER_MINIMUM = re.compile(r"\{\s*([0-9]+)")  # the 3 of a pattern's {3} or {3,5}


class Run(NamedTuple):
    """At most `length` characters, `repeats` times over.

    The two are kept apart, because one part of a schema may ask for repeats of what another part spells.
    """

    length: float
    repeats: float


ENDLESS = Run(length=math.inf, repeats=1)


def longest_forced_run(root: Json) -> float:
    """In characters. Infinite if the schema recurses."""
    finder = RunFinder(root)
    try:
        run = finder.run_of(root)
    except RecursionError:
        return math.inf
    return run.length * run.repeats


class RunFinder:
    def __init__(self, root: Json) -> None:
        self.references = References(root)
        self.num_required_keys = sum(len(as_list(part.get("required"))) for part in subschemas(root))
        self.runs_by_id: dict[int, Run] = {}  # many references may lead to one part

    def run_of(self, schema: Any) -> Run:
        """Of a schema, or of a list of them in a row."""
        if not isinstance(schema, dict):
            return in_a_row(self._run_of_each(schema))
        if id(schema) not in self.runs_by_id:
            self.runs_by_id[id(schema)] = ENDLESS  # what a reference back to this part will find
            self.runs_by_id[id(schema)] = in_a_row([own_run(schema), *self._inner_runs(schema)])
        return self.runs_by_id[id(schema)]

    def _run_of_each(self, schemas: Any) -> list[Run]:
        listed = schemas.values() if isinstance(schemas, dict) else as_list(schemas)
        return list(map(self.run_of, listed))

    def _inner_runs(self, schema: Json) -> list[Run]:
        runs = []
        for keyword in ("properties", "prefixItems", "allOf"):
            runs.append(in_a_row(self._run_of_each(schema.get(keyword))))
        for keyword in ("anyOf", "oneOf"):
            runs.append(longest_of(self._run_of_each(schema.get(keyword))))
        for keyword in ("items", "additionalItems", "propertyNames"):
            runs.append(self.run_of(schema.get(keyword)))

        # The schema for keys that are not listed may apply to every required key, whichever part requires it.
        unlisted = [self.run_of(schema.get(keyword)) for keyword in ("additionalProperties", "unevaluatedProperties")]
        unlisted += self._run_of_each(schema.get("patternProperties"))
        runs += [Run(run.length * (1 + self.num_required_keys), run.repeats) for run in unlisted]

        if "$ref" in schema:
            target = self.references.resolve(schema["$ref"])
            runs.append(ENDLESS if target is None else self.run_of(target))
        return runs


def own_run(schema: Json) -> Run:
    """What a schema's own keywords force, without its subschemas."""
    constants = [schema.get("const"), *as_list(schema.get("enum"))]
    keys = [list(as_dict(schema.get("properties"))), schema.get("required")]
    patterns = [str(schema.get("pattern", "")), *as_dict(schema.get("patternProperties"))]

    length: float = max(len(json.dumps(constant)) for constant in constants)
    length += len(json.dumps(keys)) + minimum_count(schema, "minLength")
    for pattern in patterns:
        length += forced_by_pattern(pattern)
    repeats = minimum_count(schema, "minItems") * minimum_count(schema, "minProperties")
    return Run(length, float(repeats))


def minimum_count(schema: Json, keyword: str) -> float:
    """Never under 1, because it is used as a factor."""
    count = schema.get(keyword)
    return min(max(count, 1), MAX_COUNT) if isinstance(count, int | float) else 1


def forced_by_pattern(pattern: str) -> float:
    """At worst, every quantifier repeats the whole pattern."""
    counts = [max(float(count), 1) for count in QUANTIFIER_MINIMUM.findall(pattern)]
    return len(pattern) * math.prod(counts)


def in_a_row(runs: list[Run]) -> Run:
    return Run(length=sum(run.length for run in runs), repeats=math.prod(run.repeats for run in runs))


def longest_of(runs: list[Run]) -> Run:
    length = max([0, *(run.length for run in runs)])
    repeats = max([1, *(run.repeats for run in runs)])
    return Run(length, repeats)
