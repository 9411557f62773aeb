"""Work out a ToolFormat from the calls that a template writes. It counts only if it then writes the very same text."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import Any

from ..json_values import Json
from .calls import ID, ToolFormat
from .notation import JSON_CONSTANTS, JSON_LITERALS, PYTHON_CONSTANTS, Constants, Literals, Parameters
from .probe import IDS, NAMES, ReplyProbe, calls_of, common_end, common_start

# The keys are in order, because some templates sort them.
NUMBERS = {"probe_a": 101, "probe_b": 202}
TEXT = "probe text"
SCALARS = [TEXT, 2.5, True, False, None]
ARRAY = [*SCALARS, {"a": 1, "b": 2}]
OBJECT = {"a": SCALARS, "b": {}}
EVERY_KIND = {f"probe_{index}": value for index, value in enumerate([*SCALARS, ARRAY, OBJECT])}

SPACINGS = [(", ", ": "), (",", ":")]
SPELLINGS = [JSON_CONSTANTS, PYTHON_CONSTANTS, Constants("true", "false", "None")]


class CallProbe:
    def __init__(self, probe: ReplyProbe) -> None:
        self.probe = probe

    def find_format(self) -> ToolFormat | None:
        """None if the template shows no calls, or in a way that a ToolFormat cannot describe."""
        single = self._find_single()
        if not single or not self._agrees(single, count=1):
            return None
        parallel = self._with_separator(single)
        return parallel if self._agrees(parallel, count=len(NAMES)) else single

    def _write(self, arguments: Json, count: int = 1) -> str:
        text = self.probe.reply(tool_calls=calls_of(arguments, count))
        for call_id in IDS:
            text = text.replace(call_id, ID)
        return text

    def _after_name(self, arguments: Json) -> str:
        return self._write(arguments).partition(NAMES[0])[2]

    def _agrees(self, form: ToolFormat, count: int) -> bool:
        calls = calls_of(EVERY_KIND, count)
        return form.write(calls).strip() == self.probe.reply(tool_calls=calls).strip()

    def _find_single(self) -> ToolFormat | None:
        before_name, name, rest = self._write(NUMBERS).partition(NAMES[0])
        if not name:
            return None
        after_name, as_json, after_arguments = rest.partition(JSON_LITERALS.write(NUMBERS))
        parameters = None
        if not as_json:
            with_none = self._after_name({})
            after_name = common_start(rest, with_none)
            after_arguments = with_none.removeprefix(after_name)
            parameters = self._find_parameters(after_name, after_arguments)
            if not parameters or not after_arguments.strip():
                return None

        single = ToolFormat(
            before_name=before_name.lstrip(),
            after_name=after_name,
            after_arguments=after_arguments.rstrip(),
            separator=None,
            parameters=parameters,
        )
        return single if single.tag else replace(single, before_name=before_name)

    def _with_separator(self, single: ToolFormat) -> ToolFormat:
        """What lies between two calls is the end of one, the separator and the start of the other."""
        between = self._write(NUMBERS, count=2).partition(NAMES[0])[2].partition(NAMES[1])[0]
        between = between.removeprefix(single.after_name + single.write_arguments(NUMBERS))
        after_arguments = common_start(single.after_arguments, between)
        between = between.removeprefix(after_arguments)
        before_name = common_end(single.before_name, between)
        if single.parameters and not after_arguments:  # nothing would say where the arguments end
            return single
        return replace(
            single,
            opener=single.before_name.removesuffix(before_name),
            before_name=before_name,
            after_arguments=after_arguments,
            separator=between.removesuffix(before_name),
            closer=single.after_arguments.removeprefix(after_arguments),
        )

    def _find_parameters(self, after_name: str, after_arguments: str) -> Parameters | None:
        def written(arguments: Json) -> str:
            return self._after_name(arguments).removeprefix(after_name).removesuffix(after_arguments)

        (key, number), (second_key, second_number) = NUMBERS.items()
        before_key, _, rest = written(NUMBERS).partition(key)
        after_key, _, rest = rest.partition(str(number))
        between, _, rest = rest.partition(second_key)
        after_value = rest.partition(str(second_number))[2]
        separator = between.removeprefix(after_value).removesuffix(before_key)

        def value_of(value: Any) -> str:
            return written({key: value}).removeprefix(before_key + key + after_key).removesuffix(after_value)

        quote = value_of(TEXT).partition(TEXT)[0]
        scalars = find_literals([quote], [(value, value_of(value)) for value in SCALARS])
        nested_quotes = ['"', "'", *filter(None, [quote])]
        arrays = find_literals(nested_quotes, [(ARRAY, value_of(ARRAY))])
        objects = find_literals(nested_quotes, [(OBJECT, value_of(OBJECT))])
        strings_end = quote or after_value.strip()
        if not (scalars and arrays and objects and after_key and strings_end):
            return None
        return Parameters(before_key, after_key, after_value, separator, scalars, arrays, objects)


def find_literals(quotes: Iterable[str], examples: list[tuple[Any, str]]) -> Literals | None:
    """The first that writes each example's value as its text."""
    for quote, has_bare_keys, (comma, colon), constants in product(quotes, (False, True), SPACINGS, SPELLINGS):
        literals = Literals(quote, has_bare_keys, comma, colon, constants)
        if all(literals.write(value) == text for value, text in examples):
            return literals
    return None
