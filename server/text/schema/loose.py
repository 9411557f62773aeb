"""Grammar rules for a schema that is not strict: keys come in any order, and what cannot be enforced is left out.

llguidance fixes the order of keys and refuses a whole schema for one keyword. So objects, arrays and references are
written out here, and it is given only the parts that hold none of them.
"""

from collections import deque
from typing import Any

from ..json_values import Json
from .detail import Detail
from .key_order import Members
from .keywords import ADMITTING
from .lark import Bounds, repeated
from .parts import Conjunction, PartCollector, types_in
from .values import ValueRules

EMPTY_ARRAY = '"[" "]"'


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
        self.finish()
        return root_name

    def finish(self) -> None:
        """Write every rule that has been given a name."""
        while self.unwritten:
            name, conjunction = self.unwritten.popleft()
            self.rules[name] = self._body(conjunction)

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
        if branches := self.collector.branches(conjunction):
            return " | ".join(map(self._name_of, branches))
        if not schema or schema.get("enum"):
            return self.values.single_value(schema)
        return " | ".join(self.of_type(name, schema) for name in types_in(schema))

    def of_type(self, type_name: str, schema: Json) -> str:
        """A rule's body, for a schema that has been merged."""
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
        rest = repeated(f"{self.values.comma} {self._rule_for(later_item)}", bounds.after(len(leading)))
        # From the back, because an item may be left out only with all that follow it.
        for index in reversed(range(1, len(leading))):
            name = self.rules.add(f"{self.values.comma} {leading[index]} {rest}")
            rest = name if index < bounds.fewest else f"{name}?"
        quantifier = "?" if bounds.fewest == 0 else ""
        return f'"[" ({leading[0]} {rest}){quantifier} "]"'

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
            return self._empty_object()
        braces = self.values.braces
        if listed:
            self.collector.work += len(listed)
            members = Members(listed, num_required=len(required), unlisted=unlisted, bounds=bounds)
            body = f"{braces.opening} {members.in_any_order(self.rules, braces)}"
        else:
            rest = repeated(f"{braces.comma} ({unlisted})", bounds.after(1))
            body = f"{braces.opening} ({unlisted}) {rest} {braces.closing}"
        return f"{body} | {self._empty_object()}" if may_be_empty else body

    def _empty_object(self) -> str:
        return '"{" "}"'

    def _listed_member(self, schema: Json, key: str) -> str:
        return self._member(self.values.key(key), schema_of_listed_key(schema, key), key)

    def _unlisted_members(self, schema: Json, listed_keys: list[str]) -> str:
        """The alternatives for a member whose key is not listed. Empty if there are none."""
        members = []  # the rule of a key, and the schema of its value
        for pattern, value in schema.get("patternProperties", {}).items():
            members.append((self.values.key_matching({"pattern": pattern}), value))
        other_value = schema_of_other_keys(schema)
        if other_value is not False:
            members.append((self._other_key(schema, listed_keys), other_value))
        return " | ".join(self._member(key, value) for key, value in members if value is not False)

    def _other_key(self, schema: Json, listed_keys: list[str]) -> str:
        if listed_keys:
            return self.values.key_other_than(listed_keys)
        return self.values.key_matching(self.collector.merge(self.collector.collect(schema.get("propertyNames"))))

    def _member(self, key_rule: str, value_schema: Any, key: str | None = None) -> str:
        """`key` is None if it is not listed."""
        return f"{key_rule} {self.values.colon} {self._rule_for(value_schema)}"

    def _bounds(self, schema: Json, min_keyword: str, max_keyword: str) -> Bounds:
        """If the two contradict each other, the minimum wins."""
        if self.values.detail == Detail.SHAPE:
            return Bounds()
        fewest = schema.get(min_keyword, 0)
        most = max(schema[max_keyword], fewest) if max_keyword in schema else None
        return Bounds(fewest, most)


def schema_of_listed_key(schema: Json, key: str) -> Any:
    """A key may be required without being among the properties."""
    return schema.get("properties", {}).get(key, schema.get("additionalProperties", True))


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
