"""Grammar rules for a schema that is not strict: keys come in any order, and what cannot be enforced is left out.

llguidance fixes the order of keys and refuses a whole schema for one keyword. So objects, arrays and references are
written out here, and it is given only the parts that hold none of them.
"""

from collections import deque
from typing import Any, NamedTuple

from ..json_values import Json, as_list
from .detail import Detail
from .key_order import Members
from .keywords import ADMITTING, TYPES
from .lark import Bounds, key_literal, repeated
from .merge import is_contradictory
from .parts import PartCollector, Parts
from .values import ValueRules

# A JSON string with no \u or \/ escape, by which a listed key could pass for another one.
PLAIN_STRING = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*"/'
EMPTY_ARRAY = '"[" "]"'
EMPTY_OBJECT = '"{" "}"'


class Conjunction(NamedTuple):
    """All that one value must satisfy. Each conjunction gets one rule."""

    parts: Parts
    decided: frozenset[int] = frozenset()  # the id() of each `anyOf` or `oneOf` list whose option is among the parts


def loose_rule(schema: Json, values: ValueRules) -> str:
    """Add a schema's rules to the grammar that `values` writes to, and return the name of the first."""
    if values.detail == Detail.ANY_JSON:
        return values.any_of_its_type(schema)
    return LooseWriter(schema, values).write()


class LooseWriter:
    """A rule gets its name when it is first needed, and its body later. So a schema may refer to itself."""

    def __init__(self, root: Json, values: ValueRules) -> None:
        self.root = root
        self.values = values
        self.rules = values.rules
        self.collector = PartCollector(root)
        self.names: dict[tuple[frozenset[int], frozenset[int]], str] = {}
        self.unwritten: deque[tuple[str, Conjunction]] = deque()

    def write(self) -> str:
        root_name = self._rule_for(self.root)
        while self.unwritten:
            name, conjunction = self.unwritten.popleft()
            self.rules[name] = self._body(conjunction)
        return root_name

    def _rule_for(self, schema: Any) -> str:
        return self._name_of(Conjunction(self.collector.collect(schema)))

    def _name_of(self, conjunction: Conjunction) -> str:
        identity = (frozenset(conjunction.parts), conjunction.decided)
        if identity not in self.names:
            self.names[identity] = self.rules.new_name()
            self.unwritten.append((self.names[identity], conjunction))
        return self.names[identity]

    def _body(self, conjunction: Conjunction) -> str:
        schema = self.collector.merge(conjunction.parts)
        if self.collector.is_exhausted:
            first_part = next(iter(conjunction.parts.values()), {})
            return self.values.any_of_its_type(first_part)
        if options := undecided_options(conjunction):
            return self._alternatives(conjunction, options)
        if not schema or schema.get("enum"):
            return self.values.single_value(schema)
        implied_types = ["object"] if "properties" in schema else TYPES
        return " | ".join(self._of_type(name, schema) for name in schema.get("type") or implied_types)

    def _alternatives(self, conjunction: Conjunction, options: list[Any]) -> str:
        """A rule for each option together with all else that must hold."""
        common = {part_id: part for part_id, part in conjunction.parts.items() if not holds_only(part, options)}
        branches = [common | self.collector.collect(option) for option in options if option is not False]
        possible = [branch for branch in branches if not is_contradictory(self.collector.merge(branch))]
        decided = conjunction.decided | {id(options)}
        return " | ".join(self._name_of(Conjunction(branch, decided)) for branch in possible or [common])

    def _of_type(self, type_name: str, schema: Json) -> str:
        schema = schema | {"type": [type_name]}
        if type_name == "object":
            return self._object(schema)
        if type_name == "array":
            return self._array(schema)
        return self.values.single_value(schema)

    def _array(self, schema: Json) -> str:
        prefix = schema.get("prefixItems", [])
        later_item = schema.get("items", True)
        bounds = self._bounds(schema, "minItems", "maxItems")
        if False in prefix:  # no value fits there, so the array ends before it
            prefix = prefix[: prefix.index(False)]
            later_item = False
        if later_item is False and (bounds.most is None or bounds.most > len(prefix)):
            bounds = Bounds(bounds.fewest, most=len(prefix))
        if bounds.most == 0:
            return EMPTY_ARRAY

        leading = [self._rule_for(item) for item in prefix[: bounds.most] or [later_item]]
        rest = repeated(f'", " {self._rule_for(later_item)}', bounds.after(len(leading)))
        # From the back, because an item may be left out only with all that follow it.
        for index in reversed(range(1, len(leading))):
            name = self.rules.add(f'", " {leading[index]} {rest}')
            rest = name if index < bounds.fewest else f"{name}?"
        return enclosed("[", f"{leading[0]} {rest}", "]", may_be_empty=bounds.fewest == 0)

    def _object(self, schema: Json) -> str:
        properties = schema.get("properties", {})
        required = dict.fromkeys(schema.get("required", []))  # as an ordered set
        if "patternProperties" in schema and not properties and not required:
            whole = self.values.whole_map(schema)
            if whole:
                return whole

        optional = [key for key, value in properties.items() if key not in required and value is not False]
        listed = [self._listed_member(schema, key) for key in [*required, *optional]]
        unlisted = self._unlisted_members(schema, listed_keys=list(properties | required))
        bounds = self._bounds(schema, "minProperties", "maxProperties")
        may_be_empty = not required and bounds.fewest == 0
        if bounds.most == 0 or not (listed or unlisted):
            return EMPTY_OBJECT
        if not listed:
            rest = repeated(f'", " ({unlisted})', bounds.after(1))
            return enclosed("{", f"({unlisted}) {rest}", "}", may_be_empty=may_be_empty)

        self.collector.work += len(listed)
        members = Members(listed, num_required=len(required), unlisted=unlisted, bounds=bounds)
        body = f'"{{" {members.in_any_order(self.rules)}'
        return f"{body} | {EMPTY_OBJECT}" if may_be_empty else body

    def _listed_member(self, schema: Json, key: str) -> str:
        # A key may be required without being among the properties.
        value = schema.get("properties", {}).get(key, schema.get("additionalProperties", True))
        return self._member(key_literal(key), value)

    def _unlisted_members(self, schema: Json, listed_keys: list[str]) -> str:
        """The alternatives for a member whose key is not listed. Empty if there are none."""
        members = []  # the rule of a key, and the schema of its value
        for pattern, value in schema.get("patternProperties", {}).items():
            members.append((self.values.single_value({"type": ["string"], "pattern": pattern}), value))
        other_value = schema_of_other_keys(schema)
        if other_value is not False:
            members.append((self._other_key(schema, listed_keys), other_value))
        return " | ".join(self._member(key, value) for key, value in members if value is not False)

    def _other_key(self, schema: Json, listed_keys: list[str]) -> str:
        if not listed_keys:
            key_schema = self.collector.merge(self.collector.collect(schema.get("propertyNames")))
            return self.values.single_value(key_schema | {"type": ["string"]})
        terminal = self.rules.new_name().upper()  # only a terminal can say "and not"
        self.rules[terminal] = f"{PLAIN_STRING} & ~({' | '.join(map(key_literal, listed_keys))})"
        return terminal

    def _member(self, key_rule: str, value_schema: Any) -> str:
        return f'{key_rule} ": " {self._rule_for(value_schema)}'

    def _bounds(self, schema: Json, min_keyword: str, max_keyword: str) -> Bounds:
        """If the two contradict each other, the minimum wins."""
        if self.values.detail == Detail.SHAPE:
            return Bounds()
        fewest = schema.get(min_keyword, 0)
        most = max(schema[max_keyword], fewest) if max_keyword in schema else None
        return Bounds(fewest, most)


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


def schema_of_other_keys(schema: Json) -> Any:
    """What an object demands of a value whose key it neither lists nor matches by a pattern.

    Such keys are valid by default, but a model that invents them rambles. So a schema that describes its keys, and
    gives no sign of taking others, gets none.
    """
    for keyword in ("additionalProperties", "unevaluatedProperties"):
        if keyword in schema:
            return schema[keyword]
    if schema.get("patternProperties"):
        return False
    return not schema.get("properties") or bool(ADMITTING & schema.keys())


def enclosed(opening: str, contents: str, closing: str, may_be_empty: bool) -> str:
    quantifier = "?" if may_be_empty else ""
    return f'"{opening}" ({contents}){quantifier} "{closing}"'
