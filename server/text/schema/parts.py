"""Collect and merge the parts of a schema that bear on one value, within a budget of work."""

from typing import Any

from ..json_values import Json, as_list
from .keywords import InvalidSchema
from .merge import merge
from .references import References

# In keywords and keys. References and alternatives multiply them, so a short schema could otherwise take for ever.
MAX_WORK = 100_000

Parts = dict[int, Json]  # schemas that must all hold, by id(), because a dict cannot be hashed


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
