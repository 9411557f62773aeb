"""Grammar rules for a schema that is not strict: keys come in any order, and what cannot be enforced is left out.

llguidance fixes the order of keys and refuses a whole schema for one keyword. So objects, arrays and references are
written out here, and it is given only the parts that hold none of them.
"""

import json
import re
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from .json_schema import ADMITTING, JSON_STYLE, TYPES, InvalidSchema, References, as_list, subschemas, types_of
from .schema_merge import is_contradictory, merge
from .tools import Json

MOST_WORK = 100_000  # in keywords and keys. References and alternatives multiply them; past this, any value is allowed
MOST_CHECKS = 500  # of single values; the rest are enforced by their type
# A rule's parameter has 64 bits: one for each of the first keys, and a count of the further required ones.
TRACKED_KEYS = 52
COUNTER = f"[{TRACKED_KEYS}:64]"
STRING_BODY = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*"/'
LOOKAROUND = re.compile(r"\(\?<?[=!](?:\\.|\[(?:\\.|[^\]\\])*+\]|\((?:\\.|[^()\\])*+\)|[^()\\\[])*+\)")
# Of a value with no parts, the least important first.
VALUE_KEYWORDS = [
    *("allOf", "pattern", "format", "multipleOf", "exclusiveMinimum", "exclusiveMaximum", "minimum", "maximum"),
    *("minLength", "maxLength", "enum"),
]


class Detail(IntEnum):
    """How much of a schema is enforced. Each is tried if llguidance refuses the one before."""

    ALL = 0
    WHAT_COMPILES = 1
    SHAPE = 2  # keys and types
    ANY_JSON = 3


class Conjunction(NamedTuple):
    """Parts of a schema that must all hold, and those of their `anyOf`s and `oneOf`s that are settled, by id."""

    parts: dict[int, Json]
    settled: frozenset[int] = frozenset()


def embedded(schema: Json, lenient: bool = False) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': JSON_STYLE | {'lenient': lenient}})}"


class LooseRules:
    """Adds to `rules`. `compiles` says whether llguidance takes the body of a rule."""

    def __init__(self, rules: dict[str, str], detail: Detail, compiles: Callable[[str], bool]) -> None:
        self.rules, self.detail, self.compiles = rules, detail, compiles
        self.shared: dict[str, str] = {}  # the names of values' rules, by their schemas
        self.num_names = self.num_checks = 0

    def write(self, root: Json) -> str:
        """Return the name of the schema's rule."""
        if self.detail == Detail.ANY_JSON:
            return self._by_type(root)
        self.references, self.work = References(root), 0
        self.names: dict[tuple[frozenset[int], frozenset[int]], str] = {}
        self.pending: list[tuple[str, Conjunction]] = []
        name = self._rule(root)
        for each, conjunction in self.pending:  # which grows meanwhile, so that references need no recursion
            self.rules[each] = self._body(conjunction)
        return name

    def _new_name(self) -> str:
        self.num_names += 1
        return f"part_{self.num_names}"

    def _rule(self, schema: Any) -> str:
        return self._name_of(Conjunction(self._parts(schema)))

    def _name_of(self, conjunction: Conjunction) -> str:
        if (key := (frozenset(conjunction.parts), conjunction.settled)) not in self.names:
            self.names[key] = self._new_name()
            self.pending.append((self.names[key], conjunction))
        return self.names[key]

    def _parts(self, schema: Any) -> dict[int, Json]:
        """Itself and all that its `$ref` and `allOf` lead to, but for those that only lead on."""
        found, reached = {}, [schema]
        for part in reached:  # which grows meanwhile
            if isinstance(part, dict) and id(part) not in found and self.work < MOST_WORK:
                found[id(part)] = part
                reached += [self.references.resolve(part["$ref"])] if "$ref" in part else []
                reached += as_list(part.get("allOf"))
                self.work += 1
        if len(reached) > 1 and all(id(each) in found and "$ref" in each for each in reached):
            raise InvalidSchema("a $ref leads back to itself")
        return {key: part for key, part in found.items() if part.keys() - {"$ref", "allOf"}}

    def _merge(self, parts: dict[int, Json]) -> Json:
        values = [value for part in parts.values() for value in part.values()]
        self.work += len(values) + len(parts) * sum(len(each) for each in values if isinstance(each, dict | list))
        return merge(*parts.values()) if self.work < MOST_WORK else {}

    def _body(self, conjunction: Conjunction) -> str:
        parts, settled = conjunction
        schema = self._merge(parts)
        if self.work >= MOST_WORK:
            return self._by_type(next(iter(parts.values()), {}))
        for options in (as_list(part.get(key)) for part in parts.values() for key in ("anyOf", "oneOf")):
            if options and id(options) not in settled:
                return self._alternatives(parts, options, settled | {id(options)})
        if schema.get("enum"):
            return self._value(schema)
        if not (types := schema.get("type") or (["object"] if "properties" in schema else TYPES * bool(schema))):
            return self._value({})
        writers = {"object": self._object, "array": self._array}
        return " | ".join(writers.get(kind, self._value)(schema | {"type": [kind]}) for kind in types)

    def _alternatives(self, parts: dict[int, Json], options: list[Any], settled: frozenset[int]) -> str:
        # A part that holds nothing but these options has no more to say.
        parts = {key: part for key, part in parts.items() if list(map(id, part.values())) != [id(options)]}
        branches = [parts | self._parts(option) for option in options if option is not False]
        possible = [each for each in branches if not is_contradictory(self._merge(each))]
        return " | ".join(self._name_of(Conjunction(each, settled)) for each in possible or [parts])

    def _by_type(self, schema: Json) -> str:
        kinds = [kind for kind in types_of(schema) if kind in TYPES]
        return self._value({"type": kinds} if kinds else {})

    def _value(self, schema: Json) -> str:
        """The name of a rule that llguidance writes."""
        kept = {key: schema[key] for key in ("type", *VALUE_KEYWORDS) if schema.get(key, []) != []}
        if (key := json.dumps(kept)) not in self.shared:
            self.shared[key] = name = self._new_name()
            self.rules[name] = embedded(self._enforceable(kept), lenient=True)
        return self.shared[key]

    def _enforceable(self, schema: Json) -> Json:
        by_type = {"type": schema["type"]} if schema.get("type") else {}
        if self.detail == Detail.ALL:
            return schema
        while self.detail == Detail.WHAT_COMPILES and schema.keys() - {"type"} and self.num_checks < MOST_CHECKS:
            self.num_checks += 1
            if self.compiles(embedded(schema, lenient=True)):
                return schema
            if LOOKAROUND.search(schema.get("pattern", "")[:1000]):
                schema = schema | {"pattern": LOOKAROUND.sub("", schema["pattern"][:1000]) + schema["pattern"][1000:]}
            else:
                least = next(key for key in VALUE_KEYWORDS if key in schema)
                schema = {key: schema[key] for key in schema if key != least}
        return by_type

    def _array(self, schema: Json) -> str:
        prefix, item = schema.get("prefixItems", []), schema.get("items", True)
        fewest, most = self._bounds(schema, "Items")
        if False in prefix:
            prefix, item = prefix[: prefix.index(False)], False
        if item is False:
            most = len(prefix) if most is None else min(most, len(prefix))
        if most == 0:
            return '"[" "]"'
        first, *others = [self._rule(each) for each in prefix[:most] or [item]]
        count = 1 + len(others)
        rest = repeated(f'", " {self._rule(item)}', fewest - count, None if most is None else most - count)
        for index in reversed(range(1, count)):
            self.rules[name := self._new_name()] = f'", " {others[index - 1]} {rest}'
            rest = name if index < fewest else f"{name}?"
        return f'"[" ({first} {rest}){"" if fewest else "?"} "]"'

    def _object(self, schema: Json) -> str:
        listed, required = schema.get("properties", {}), dict.fromkeys(schema.get("required", []))
        if "patternProperties" in schema and not (listed or required) and (whole := self._flat_map(schema)):
            return whole
        optional = [key for key in listed if key not in required and listed[key] is not False]
        unlisted = schema.get("additionalProperties", True)
        members = [f'{literal(key)} ": " {self._rule(listed.get(key, unlisted))}' for key in [*required, *optional]]
        others = self._other_members(schema, list(listed | required))
        fewest, most = self._bounds(schema, "Properties")
        if most == 0 or not (members or others):
            return '"{" "}"'
        if not members:
            rest = repeated(f'", " ({others})', fewest - 1, None if most is None else most - 1)
            return f'"{{" (({others}) {rest}){"" if fewest else "?"} "}}"'
        self.work += len(members)
        is_counted = not others and len(members) <= TRACKED_KEYS
        sizes = (min(fewest, len(members)), most and max(most, len(required))) if is_counted else (0, None)
        start = self._in_any_order(members, len(required), others, *sizes)
        return f'"{{" {start}' + ("" if required or fewest else ' | "{" "}"')

    def _flat_map(self, schema: Json) -> str | None:
        """llguidance tells keys apart by their patterns. It can be given an object in which no order matters."""
        if self.detail == Detail.SHAPE or self.num_checks >= MOST_CHECKS:
            return None
        if any({"properties", "required", "$ref"} & part.keys() for part in subschemas(schema)):
            return None
        self.num_checks += 1
        if not self.compiles(body := embedded(schema, lenient=True)):
            return None
        self.rules[name := self._new_name()] = body
        return name

    def _in_any_order(self, members: list[str], num_required: int, others: str, fewest: int, most: int | None) -> str:
        """The members and the closing brace. The required ones come first in the list."""
        member, after = self._new_name(), self._new_name()
        choices = [f"({others}) {after}::_"] * bool(others)
        for index, body in enumerate(members):
            if index < TRACKED_KEYS:
                is_allowed = f"bit_clear({index})"
                if most and index >= num_required:  # room is kept for the required keys
                    num_spare = min(most - num_required, TRACKED_KEYS)
                    is_allowed = f"and({is_allowed}, bit_count_lt([{num_required}:{TRACKED_KEYS}], {num_spare}))"
                choices.append(f"{body} {after}::set_bit({index}) %if {is_allowed}")
            elif index < num_required:  # these keep their order among themselves
                choices.append(f"{body} {after}::incr({COUNTER}) %if eq({COUNTER}, {index - TRACKED_KEYS})")
            else:  # and these could repeat
                choices.append(f"{body} {after}::_")
        num_counted = max(num_required - TRACKED_KEYS, 0)
        may_end = f"and(bit_count_ge(_, {fewest}), eq({COUNTER}, {num_counted}))"
        if num_required:
            may_end = f"and({may_end}, is_ones([0:{min(num_required, TRACKED_KEYS)}]))"
        may_go_on = "true"
        if not others and len(members) <= max(TRACKED_KEYS, num_required):
            num_tracked = min(len(members), TRACKED_KEYS, most or TRACKED_KEYS)
            may_go_on = f"or(bit_count_lt([0:{TRACKED_KEYS}], {num_tracked}), lt({COUNTER}, {num_counted}))"
        self.rules[f"{member}::_"] = " | ".join(choices)
        self.rules[f"{after}::_"] = f'"}}" %if {may_end} | ", " {member}::_ %if {may_go_on}'
        return f"{member}::0"

    def _other_members(self, schema: Json, listed: list[str]) -> str:
        """Those whose keys are not listed. Such keys are valid by default, but a model that invents them rambles."""
        patterns = schema.get("patternProperties", {})
        is_closed = patterns or (schema.get("properties") and not ADMITTING & schema.keys())
        unlisted = schema.get("additionalProperties", schema.get("unevaluatedProperties", not is_closed))
        keys = [(self._value({"type": ["string"], "pattern": each}), patterns[each]) for each in patterns]
        if listed and unlisted is not False:
            name = self._new_name().upper()
            self.rules[name] = f"{STRING_BODY} & ~({' | '.join(map(literal, listed))})"
            keys.append((name, unlisted))
        elif unlisted is not False:
            names = self._merge(self._parts(schema.get("propertyNames")))
            keys.append((self._value(names | {"type": ["string"]}), unlisted))
        return " | ".join(f'{key} ": " {self._rule(value)}' for key, value in keys if value is not False)

    def _bounds(self, schema: Json, noun: str) -> tuple[int, int | None]:
        if self.detail == Detail.SHAPE:
            return 0, None
        fewest, most = schema.get(f"min{noun}", 0), schema.get(f"max{noun}")
        return fewest, None if most is None else max(most, fewest)


def literal(key: str) -> str:
    return json.dumps(json.dumps(key, ensure_ascii=False))


def repeated(body: str, fewest: int, most: int | None) -> str:
    if most is not None and most <= 0:
        return ""
    fewest = max(fewest, 0) if most is None else min(max(fewest, 0), most)
    return f"({body}){{{fewest},{'' if most is None else most}}}"
