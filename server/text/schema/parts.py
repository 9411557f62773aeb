"""Collect and merge the parts of a schema that bear on one value, within a budget of work."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..json_values import Json, as_list
from .keywords import TYPES, InvalidSchema
from .merge import is_contradictory, merge
from .references import References

# In keywords and keys. References and alternatives multiply them, so a short schema could otherwise take for ever.
MAX_WORK = 100_000

Parts = dict[int, Json]  # schemas that must all hold, by id(), because a dict cannot be hashed


class Conjunction(NamedTuple):
    """All that one value must satisfy."""

    parts: Parts
    decided: frozenset[int] = frozenset()  # the id() of each `anyOf` or `oneOf` list whose option is among the parts


class PartCollector:
    def __init__(self, root: Json) -> None:
        self.references = References(root)
        self.work = 0

    @property
    def is_exhausted(self) -> bool:
        return self.work >= MAX_WORK

    def collect(self, schema: Any) -> Parts:
        """A schema and all that its `$ref` and `allOf` lead to, but for those that only lead on."""
        parts: Parts = {}
        reached = [schema]
        for part in reached:  # which grows meanwhile
            if not isinstance(part, dict) or id(part) in parts or self.is_exhausted:
                continue
            parts[id(part)] = part
            if "$ref" in part:
                reached.append(self.references.resolve(part["$ref"]))
            reached += as_list(part.get("allOf"))
            self.work += 1
        every_part_leads_on = all(id(part) in parts and "$ref" in part for part in reached)
        if len(reached) > 1 and every_part_leads_on:
            raise InvalidSchema("a $ref leads back to itself")
        return {part_id: part for part_id, part in parts.items() if part.keys() - {"$ref", "allOf"}}

    def merge(self, parts: Parts) -> Json:
        """Once the budget is spent, this is the schema that allows anything."""
        values = [value for part in parts.values() for value in part.values()]
        num_entries = sum(len(value) for value in values if isinstance(value, dict | list))
        self.work += len(values) + len(parts) * num_entries  # merging each part may go through every entry
        return {} if self.is_exhausted else merge(*parts.values())

    def branches(self, conjunction: Conjunction) -> list[Conjunction]:
        """Each option of its first open choice, together with all else that must hold. Empty if it has no choice."""
        options = undecided_options(conjunction)
        if not options:
            return []
        common = {part_id: part for part_id, part in conjunction.parts.items() if not holds_only(part, options)}
        branches = [common | self.collect(option) for option in options if option is not False]
        possible = [branch for branch in branches if not is_contradictory(self.merge(branch))]
        decided = conjunction.decided | {id(options)}
        return [Conjunction(branch, decided) for branch in possible or [common]]

    def alternatives(self, schema: Any) -> Iterator[Json]:
        """Merged schemas with no choice left in them, of which a value must match one."""
        pending = [Conjunction(self.collect(schema))]
        while pending:
            conjunction = pending.pop()
            if self.is_exhausted:
                yield {}
                return
            if branches := self.branches(conjunction):
                pending += reversed(branches)
            else:
                yield self.merge(conjunction.parts)


def types_in(merged: Json) -> list[str]:
    implied = ["object"] if "properties" in merged else TYPES
    return merged.get("type") or implied


def undecided_options(conjunction: Conjunction) -> list[Any]:
    """The first `anyOf` or `oneOf` that no option has been chosen from, or an empty list."""
    for part in conjunction.parts.values():
        for keyword in ("anyOf", "oneOf"):
            options = as_list(part.get(keyword))
            if options and id(options) not in conjunction.decided:
                return options
    return []


def holds_only(part: Json, options: list[Any]) -> bool:
    """Such a part has no more to say once an option is chosen."""
    return len(part) == 1 and next(iter(part.values())) is options
