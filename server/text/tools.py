"""How each family of models writes a tool call, and how tools reach a template that does not know them."""

import hashlib
import json
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

Json = dict[str, Any]

GENERIC_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{its arguments}}}}
</tool_call>"""

GENERIC_MARKERS = "<tool_call> </tool_call> <tool_response> </tool_response>"


@dataclass(frozen=True)
class ToolFormat:
    """Calls read: opener, first, NAME, middle, ARGUMENTS, then (between, NAME, middle, ARGUMENTS)..., then last."""

    opener: str  # may be a control token
    first: str
    middle: str
    between: str | None  # None if a turn can hold only one call
    last: str
    only_at_start: bool = False  # the opener could also be ordinary prose
    id_length: int | None = None  # what the template demands of a call's id
    is_native: bool = True

    def write(self, calls: list[Json]) -> str:
        parts = [f"{call['name']}{self.middle}{json.dumps(call['arguments'], ensure_ascii=False)}" for call in calls]
        return self.opener + self.first + (self.between or "").join(parts) + self.last

    def adapt(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """The messages and tools to give the template."""
        if self.is_native:
            return [self._shorten_ids(message) for message in messages] if self.id_length else messages, tools
        plain: list[Json] = []
        for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
            if is_result:
                results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
                plain.append({"role": "user", "content": "\n".join(results)})
            else:
                plain += map(self._with_calls_as_text, run)
        if tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
            content = "\n\n".join([*system, GENERIC_INSTRUCTIONS.format(tools=listed)])
            plain.insert(0, {"role": "system", "content": content})
        return plain, []

    def _with_calls_as_text(self, message: Json) -> Json:
        if not (calls := message.get("tool_calls")):
            return message
        content = "\n".join(filter(None, [message["content"], self.write([call["function"] for call in calls])]))
        return {key: message[key] for key in message if key != "tool_calls"} | {"content": content}

    def _shorten_ids(self, message: Json) -> Json:
        def short(call_id: str) -> str:
            return hashlib.sha256(call_id.encode()).hexdigest()[: self.id_length]

        if "tool_calls" in message:
            return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
        return (
            message | {"tool_call_id": short(message.get("tool_call_id", ""))} if message["role"] == "tool" else message
        )


NAME, ARGUMENTS = '{"name": "', '", "arguments": '
HERMES = ToolFormat("<tool_call>", f"\n{NAME}", ARGUMENTS, f"}}\n</tool_call>\n<tool_call>\n{NAME}", "}\n</tool_call>")
LLAMA = ToolFormat(NAME, "", '", "parameters": ', None, "}", only_at_start=True)
MISTRAL = ToolFormat("[TOOL_CALLS]", f"[{NAME}", ARGUMENTS, f"}}, {NAME}", "}]", id_length=9)
GENERIC = replace(HERMES, is_native=False)


def find_tool_format(template: str) -> ToolFormat:
    if "tools" not in template:
        return GENERIC
    if "<tool_call>" in template and "<function=" not in template and "<arg_key>" not in template:
        return HERMES
    if "[TOOL_CALLS]" in template and "[ARGS]" not in template:
        return replace(MISTRAL, first=f" [{NAME}") if "[TOOL_CALLS] [" in template else MISTRAL
    return LLAMA if "ipython" in template and '"parameters"' in template else GENERIC
