"""Rewrite tools, calls and their results into what a chat template can render."""

import copy
import hashlib
import json
from itertools import groupby

from .json_values import Json
from .schema.keywords import subschemas, types_of
from .tools import GENERIC

GENERIC_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{its arguments}}}}
</tool_call>"""

GENERIC_MARKERS = "<tool_call> </tool_call> <tool_response> </tool_response>"


def with_tools_as_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a template that knows no tools: they, the calls and the results all become ordinary messages' text."""
    rewritten: list[Json] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in run]
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += map(with_calls_as_text, run)
    return with_instructions(rewritten, tools) if tools else rewritten


def with_calls_as_text(message: Json) -> Json:
    if not message.get("tool_calls"):
        return message
    rewritten = dict(message)
    calls = GENERIC.write([call["function"] for call in rewritten.pop("tool_calls")])
    rewritten["content"] = f"{message['content']}\n{calls}" if message["content"] else calls
    return rewritten


def with_instructions(messages: list[Json], tools: list[Json]) -> list[Json]:
    """List the tools at the end of the system message, which is added if there is none."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = GENERIC_INSTRUCTIONS.format(tools=listing)
    first, *later = messages
    if first["role"] == "system":
        return [{"role": "system", "content": f"{first['content']}\n\n{instructions}"}, *later]
    return [{"role": "system", "content": instructions}, *messages]


def with_short_ids(message: Json, length: int) -> Json:
    """For a template that demands ids of one length. They are hashed, so a call and its result still match."""

    def shorten(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:length]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": shorten(call["id"])} for call in message["tool_calls"]]}
    if message["role"] == "tool":
        return message | {"tool_call_id": shorten(message.get("tool_call_id", ""))}
    return message


def completed_tool(tool: Json) -> Json:
    """For a template that needs a tool's optional fields, or that fails on a list of types with null in it."""
    function = {
        "name": tool["function"]["name"],
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    }
    function |= copy.deepcopy(tool["function"])
    for part in list(subschemas(function["parameters"])):
        types = types_of(part)
        if "null" in types and len(types) > 1:
            del part["type"]
            part.setdefault("anyOf", [{"type": name} for name in types])
    return tool | {"function": function}
