"""Which orders of messages a template can take, and how to put any conversation into one of them.

Some templates refuse what they do not expect, and others silently leave it out. So each is tried on a few orders.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from .json_schema import subschemas, types_of
from .tools import Json

CALL = {"id": "probe0000", "type": "function", "function": {"name": "probe", "arguments": {}}}


@dataclass(frozen=True)
class TurnRules:
    takes_system: bool
    takes_late_system: bool
    repeatable_roles: frozenset[str]
    takes_assistant_first: bool
    takes_user_after_tool: bool  # or after a call

    @staticmethod
    def of(render: Callable[[list[Json]], str]) -> TurnRules:
        def takes(*roles: str) -> bool:
            messages: list[Json] = [{"role": role, "content": f"probe{at}"} for at, role in enumerate(roles)]
            for at, role in enumerate(roles):
                if role == "tool":
                    messages[at - 1] |= {"content": "", "tool_calls": [CALL]}
                    messages[at]["tool_call_id"] = CALL["id"]
            try:
                text = render(messages)
            except Exception:  # a template is a program, and can fail in any way
                return False
            return all(message["content"] in text for message in messages)

        repeats = {
            "system": takes("system", "system", "user"),
            "user": takes("user", "user"),
            "assistant": takes("user", "assistant", "assistant", "user"),
            "call": takes("user", "assistant", "assistant", "tool"),  # after the assistant's text
            "tool": True,
        }
        return TurnRules(
            takes_system=takes("system", "user"),
            takes_late_system=takes("system", "user", "assistant", "system", "user"),
            repeatable_roles=frozenset(role for role in repeats if repeats[role]),
            takes_assistant_first=takes("assistant", "user"),
            takes_user_after_tool=takes("user", "assistant", "tool", "user"),
        )

    def apply(self, messages: list[Json]) -> list[Json]:
        """Messages that the template takes as they are come back unchanged."""
        fitted: list[Json] = []
        has_begun = False  # the turns, after any system messages at the start
        has_replied = False  # in text, since the user last wrote
        for message in messages:
            role = message["role"]
            if role == "system" and not (self.takes_late_system if has_begun else self.takes_system):
                role = "user"
            if role == "assistant" and not (has_begun or self.takes_assistant_first):
                fitted.append({"role": "user", "content": ""})
            follows_calls = bool(fitted) and kind_of(fitted[-1]) in ("call", "tool")
            if role == "user" and follows_calls and not (has_replied or self.takes_user_after_tool):
                fitted.append({"role": "assistant", "content": ""})
            fitted.append(message | {"role": role})
            has_replied = role != "user" and (has_replied or kind_of(message) == "assistant")
            has_begun |= role != "system"

        def run_of(message: Json) -> str:
            return kind_of(message) if "call" in self.repeatable_roles else message["role"]

        runs = ((kind, list(run)) for kind, run in groupby(fitted, run_of))
        return [each for kind, run in runs for each in (run if kind in self.repeatable_roles else [join(run)])]


def kind_of(message: Json) -> str:
    return "call" if message.get("tool_calls") else message["role"]


def join(run: list[Json]) -> Json:
    joined = {key: value for message in run for key, value in message.items()}
    joined["content"] = "\n\n".join(message["content"] for message in run if message["content"])
    if "tool_calls" in joined:
        joined["tool_calls"] = [call for message in run for call in message.get("tool_calls", [])]
    return joined


def complete_tools(tools: list[Json]) -> list[Json]:
    """For a template that needs the optional fields, or knows no type null."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    functions = [{"name": tool["function"]["name"]} | defaults | copy.deepcopy(tool["function"]) for tool in tools]
    for part in list(subschemas([function["parameters"] for function in functions])):
        if "null" in (kinds := types_of(part)) and len(kinds) > 1:
            del part["type"]
            part.setdefault("anyOf", [{"type": kind} for kind in kinds])
    return [tool | {"function": function} for tool, function in zip(tools, functions, strict=True)]
