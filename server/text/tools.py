"""How each family of models writes a tool call."""

import json
from dataclasses import dataclass, replace

from .json_values import Json


@dataclass(frozen=True)
class ToolFormat:
    """The fixed text around the tools' names and their arguments, which are JSON. Two calls read:

    opener before_name NAME after_name ARGUMENTS between_calls NAME after_name ARGUMENTS closer
    """

    opener: str  # may be a control token
    before_name: str
    after_name: str
    between_calls: str | None  # None if a turn can hold only one call
    closer: str
    only_at_start: bool = False  # for an opener that could also be ordinary prose
    id_length: int | None = None  # what the template demands of a call's id
    is_native: bool = True  # whether the template itself knows about tools

    def write(self, functions: list[Json]) -> str:
        """The text of some calls, each given as a name and arguments."""
        calls = []
        for function in functions:
            arguments = json.dumps(function["arguments"], ensure_ascii=False)
            calls.append(f"{function['name']}{self.after_name}{arguments}")
        return self.opener + self.before_name + (self.between_calls or "").join(calls) + self.closer


HERMES = ToolFormat(
    opener="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    between_calls='}\n</tool_call>\n<tool_call>\n{"name": "',
    closer="}\n</tool_call>",
)
LLAMA = ToolFormat(
    opener='{"name": "',
    before_name="",
    after_name='", "parameters": ',
    between_calls=None,
    closer="}",
    only_at_start=True,
)
MISTRAL = ToolFormat(
    opener="[TOOL_CALLS]",
    before_name='[{"name": "',
    after_name='", "arguments": ',
    between_calls='}, {"name": "',
    closer="}]",
    id_length=9,
)
MISTRAL_WITH_SPACE = replace(MISTRAL, before_name=" " + MISTRAL.before_name)
# For any other template. A system message teaches it to the model.
GENERIC = replace(HERMES, is_native=False)


def find_tool_format(template: str) -> ToolFormat:
    """Go by the markers in a template's source."""
    if "tools" not in template:
        return GENERIC
    # Some later formats keep an earlier one's opener, but write a call in another way.
    writes_xml_arguments = "<function=" in template or "<arg_key>" in template
    if "<tool_call>" in template and not writes_xml_arguments:
        return HERMES
    if "[TOOL_CALLS]" in template and "[ARGS]" not in template:
        return MISTRAL_WITH_SPACE if "[TOOL_CALLS] [" in template else MISTRAL
    if "ipython" in template and '"parameters"' in template:
        return LLAMA
    return GENERIC
