"""Grammar rules for a schema that is not strict: keys come in any order, and what cannot be enforced is left out.

llguidance fixes the order of keys and refuses a whole schema for one keyword. So objects, arrays and references are
written out here, and it is given only the parts that hold none of them.
"""

import json
import re
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from redpoll.server.text.json_schema import ADMITTING, JSON_STYLE, TYPES, InvalidSchema, References, as_list
from redpoll.server.text.schema_merge import merge
from redpoll.server.text.tools import Json

MOST_WORK = 100_000  # in keywords and keys. References and alternatives multiply them; past this, any value is allowed
MOST_CHECKS = 500  # of single values; the rest are enforced by their type
# A rule's parameter has 64 bits: one for each of the first keys, and a count of the further required ones.
TRACKED_KEYS = 52
COUNTER = f"[{TRACKED_KEYS}:64]"
STRING_BODY = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*"/'
LOOKAROUND = re.compile(r"\(\?<?[=!](?:\\.|\[(?:\\.|[^\]\\])*+\]|\((?:\\.|[^()\\])*+\)|[^()\\\[])*+\)")
# Of a value with no parts, the least important first.
VALUE_KEYWORDS = [
    *("pattern", "format", "multipleOf", "exclusiveMinimum", "exclusiveMaximum", "minimum", "maximum"),
    *("minLength", "maxLength", "const", "enum"),
]


class Detail(IntEnum):
    """How much of a schema is enforced. Each is tried if llguidance refuses the one before."""

    ALL = 0
    WHAT_COMPILES = 1
    SHAPE = 2  # keys and types
    ANY_JSON = 3


def embedded(schema: Json, lenient: bool = False) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': JSON_STYLE | {'lenient': lenient}})}"


class LooseRules:
    """Adds to `rules`. `compiles` says whether llguidance takes the body of a rule."""

    def __init__(self, rules: dict[str, str], detail: Detail, compiles: Callable[[str], bool]) -> None:
        self.rules, self.detail, self.compiles = rules, detail, compiles
        self.shared: dict[str, str] = {}  # the names of values' rules, by their schemas
        self.num_names = self.num_checks = self.work = 0

    def write(self, root: Json) -> str:
        """Return the name of the schema's rule."""
        if self.detail == Detail.ANY_JSON:
            return self._value({"type": "object"} if root.get("type") == "object" else {})
        self.references = References(root)
        self.targets: dict[int, Any] = {}  # of the schemas that are only a $ref, by id
        self.names: dict[int, tuple[str, Any]] = {}  # by a schema's id, which holds only while it is kept
        self.pending: list[tuple[str, Any]] = []
        name = self._rule(root)
        for each, schema in self.pending:  # which grows meanwhile, so that a chain of references needs no recursion
            self.rules[each] = self._body(schema) if self.work < MOST_WORK else self._value({})
        return name

    def _new_name(self) -> str:
        self.num_names += 1
        return f"part_{self.num_names}"

    def _rule(self, schema: Any) -> str:
        if id(schema) not in self.names:
            self.names[id(schema)] = self._new_name(), schema
            self.pending.append(self.names[id(schema)])
        return self.names[id(schema)][0]

    def _body(self, given: Any) -> str:
        if isinstance(given, dict) and "$ref" in given and merge(given).keys() == {"$ref"}:
            return self._rule(self._follow(given))
        schema = self._flatten(given)
        for key in ("anyOf", "oneOf"):
            if options := [each for each in schema.pop(key, []) if each is not False]:
                return " | ".join(self._rule({"allOf": [schema, each]} if schema else each) for each in options)
        if "const" in schema or "enum" in schema:
            return self._value(schema)
        implied = "object" if "properties" in schema else None
        if not (types := schema.get("type") or ([implied] if implied else TYPES * bool(schema))):
            return self._value({})
        writers = {"object": self._object, "array": self._array}
        return " | ".join(writers.get(kind, self._value)(schema | {"type": [kind]}) for kind in types)

    def _follow(self, reference: Json) -> Any:
        end = target = self.references.resolve(reference["$ref"])
        while id(end) in self.targets:
            end = self.targets[id(end)]
        if end is reference:
            raise InvalidSchema("a $ref leads back to itself")
        self.targets[id(reference)] = target
        return target

    def _flatten(self, schema: Any) -> Json:
        """One schema for itself, its `allOf` and its `$ref`."""
        parts, seen = [schema], set()
        for part in parts:  # which grows meanwhile
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                parts += [self.references.resolve(part.get("$ref")), *as_list(part.get("allOf"))]
                self.work += sum(1 + len(each) if isinstance(each, dict | list) else 1 for each in part.values())
        distinct = {id(part): part for part in parts if isinstance(part, dict)}
        return {key: value for key, value in merge(*distinct.values()).items() if key not in ("$ref", "allOf")}

    def _value(self, schema: Json) -> str:
        """The name of a rule that llguidance writes."""
        kept = {key: schema[key] for key in ("type", *VALUE_KEYWORDS) if key in schema}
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
        optional = [key for key in listed if key not in required and listed[key] is not False]
        unlisted = schema.get("additionalProperties", True)
        members = [f'{literal(key)} ": " {self._rule(listed.get(key, unlisted))}' for key in [*required, *optional]]
        others, (fewest, most) = (
            self._other_members(schema, list(listed | required)),
            self._bounds(schema, "Properties"),
        )
        if most == 0 or not (members or others):
            return '"{" "}"'
        if not members:
            rest = repeated(f'", " ({others})', fewest - 1, None if most is None else most - 1)
            return f'"{{" (({others}) {rest}){"" if fewest else "?"} "}}"'
        is_counted = not others and len(members) <= TRACKED_KEYS
        sizes = (min(fewest, len(members)), most and max(most, len(required))) if is_counted else (0, None)
        start = self._in_any_order(members, len(required), others, *sizes)
        return f'"{{" {start}' + ("" if required or fewest else ' | "{" "}"')

    def _in_any_order(self, members: list[str], num_required: int, others: str, fewest: int, most: int | None) -> str:
        """The members and the closing brace. The required ones come first in the list."""
        member, after = self._new_name(), self._new_name()
        choices = [f"({others}) {after}::_"] * bool(others)
        for index, body in enumerate(members):
            if index < TRACKED_KEYS:
                choices.append(f"{body} {after}::set_bit({index}) %if bit_clear({index})")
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
            may_end = f"or({may_end}, not({may_go_on}))"  # if `most` were reached, nothing else could follow
        self.rules[f"{member}::_"] = " | ".join(choices)
        self.rules[f"{after}::_"] = f'"}}" %if {may_end} | ", " {member}::_ %if {may_go_on}'
        return f"{member}::0"

    def _other_members(self, schema: Json, listed: list[str]) -> str:
        """Those whose keys are not listed. Such keys are valid by default, but a model that invents them rambles."""
        patterns = schema.get("patternProperties", {})
        is_closed = patterns or (schema.get("properties") and not ADMITTING & schema.keys())
        unlisted = schema.get("additionalProperties", not is_closed)
        keys = [(self._value({"type": ["string"], "pattern": each}), patterns[each]) for each in patterns]
        if listed and unlisted is not False:
            name = self._new_name().upper()
            self.rules[name] = f"{STRING_BODY} & ~({' | '.join(map(literal, listed))})"
            keys.append((name, unlisted))
        elif unlisted is not False:
            keys.append((self._value(self._flatten(schema.get("propertyNames")) | {"type": ["string"]}), unlisted))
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
