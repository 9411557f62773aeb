"""Rewrite tools, calls and their results into what a chat template can render."""

import copy
import hashlib
import json
from collections import defaultdict, deque
from itertools import groupby

from .json_values import Json
from .schema.keywords import subschemas, types_of
from .syntax.calls import HERMES, ID_LENGTH, ToolFormat

INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write:
{example}"""
EXAMPLE_ID = "0" * ID_LENGTH

GENERIC_MARKERS = "<tool_call> </tool_call> <tool_response> </tool_response>"


def with_tools_as_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a template that knows no tools: they, the calls and the results all become ordinary messages' text."""
    rewritten: list[Json] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in run]
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += [with_calls_as_text(message, HERMES) for message in run]
    return with_instructions(rewritten, tools, HERMES) if tools else rewritten


def with_calls_as_text(message: Json, tool_format: ToolFormat) -> Json:
    if not message.get("tool_calls"):
        return message
    rewritten = dict(message)
    calls = tool_format.write(rewritten.pop("tool_calls"))
    rewritten["content"] = f"{message['content']}\n{calls}" if message["content"] else calls
    return rewritten


def with_instructions(messages: list[Json], tools: list[Json], tool_format: ToolFormat) -> list[Json]:
    """List the tools at the end of the system message, which is added if there is none."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    arguments = tool_format.write_arguments({"name": "value"}) if tool_format.parameters else "{its arguments}"
    call = tool_format.head("the tool's name", EXAMPLE_ID) + arguments + tool_format.tail(EXAMPLE_ID)
    instructions = INSTRUCTIONS.format(tools=listing, example=tool_format.opener + call + tool_format.closer)
    first, *later = messages
    if first["role"] == "system":
        return [{"role": "system", "content": f"{first['content']}\n\n{instructions}"}, *later]
    return [{"role": "system", "content": instructions}, *messages]


def with_one_call_a_turn(messages: list[Json]) -> list[Json]:
    """For a template that takes no more. Each call becomes a turn of its own, which its result follows."""
    exchanges: list[tuple[Json, list[Json]]] = []  # a turn, and the results that follow it
    for message in messages:
        if message["role"] == "tool" and exchanges:
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    return [message for turn, results in exchanges for message in split_turn(turn, results)]


def split_turn(turn: Json, results: list[Json]) -> list[Json]:
    """The results may be in any order, and the calls may share an id. Calls that have no result come last."""
    calls = list(turn.get("tool_calls", []))
    if not calls:
        return [turn, *results]
    ids = [call["id"] for call in calls]
    if results and results[0].get("tool_call_id") in ids:  # the turn itself keeps the call that is answered first
        first = ids.index(results[0]["tool_call_id"])
        calls[0], calls[first] = calls[first], calls[0]

    unwritten = dict(enumerate(calls[1:]))
    places_by_id: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for place, call in unwritten.items():
        places_by_id[call["id"]].append(place)

    rewritten = [turn | {"tool_calls": calls[:1]}, *results[:1]]
    for result in results[1:]:
        if places := places_by_id[result.get("tool_call_id")]:
            rewritten.append(turn_for(unwritten.pop(places.popleft())))
        rewritten.append(result)
    return [*rewritten, *map(turn_for, unwritten.values())]


def turn_for(call: Json) -> Json:
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def with_arguments_as_text(message: Json) -> Json:
    """For a template that writes them out as they come."""
    calls = []
    for call in message.get("tool_calls", []):
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls} if calls else message


def with_short_ids(message: Json) -> Json:
    """For a template that demands ids of one length. Others are hashed, so a call and its result still match."""

    def shorten(call_id: str) -> str:
        return call_id if len(call_id) == ID_LENGTH else hashlib.sha256(call_id.encode()).hexdigest()[:ID_LENGTH]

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
