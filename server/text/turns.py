"""Which orders of messages a template can take, and how to put any conversation into one of them.

Some templates refuse what they do not expect, and others silently leave it out. So each is tried on a few orders.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from .json_values import Json

PROBE_CALL: Json = {"id": "probe0000", "type": "function", "function": {"name": "called_probe", "arguments": {}}}


@dataclass(frozen=True)
class TurnRules:
    takes_system: bool  # at the start
    takes_late_system: bool
    takes_assistant_first: bool
    takes_user_after_tool: bool  # or after a call
    repeatable_kinds: frozenset[str]  # the kinds of message (see `kind_of`) that may follow one of the same role

    @staticmethod
    def probe(render: Callable[[list[Json]], str]) -> TurnRules:
        """Find the rules of the template that `render` runs."""

        def takes(*roles: str) -> bool:
            messages = probe_messages(roles)
            try:
                text = render(messages)
            except Exception:  # a template is a program, and can fail in any way
                return False
            return all(message["content"] in text for message in messages)

        is_repeatable = {
            "system": takes("system", "system", "user"),
            "user": takes("user", "user"),
            "assistant": takes("user", "assistant", "assistant", "user"),
            "call": takes("user", "assistant", "assistant", "tool"),  # after the assistant's text
            "tool": True,
        }
        return TurnRules(
            takes_system=takes("system", "user"),
            takes_late_system=takes("system", "user", "assistant", "system", "user"),
            takes_assistant_first=takes("assistant", "user"),
            takes_user_after_tool=takes("user", "assistant", "tool", "user"),
            repeatable_kinds=frozenset(kind for kind in is_repeatable if is_repeatable[kind]),
        )

    def apply(self, messages: list[Json]) -> list[Json]:
        """Messages that the template takes as they are come back unchanged."""
        return self._join_repeats(self._fit_roles(messages))

    def _fit_roles(self, messages: list[Json]) -> list[Json]:
        """Give the user a system message that the template would not take, and put in empty turns that it needs."""
        fitted: list[Json] = []
        has_begun = False  # whether there has been a turn, after any system messages at the start
        has_replied = False  # whether the assistant has written text since the user last wrote
        for message in messages:
            role = message["role"]
            takes_system_here = self.takes_late_system if has_begun else self.takes_system
            if role == "system" and not takes_system_here:
                role = "user"

            if role == "assistant" and not has_begun and not self.takes_assistant_first:
                fitted.append({"role": "user", "content": ""})
            follows_tools = bool(fitted) and kind_of(fitted[-1]) in ("call", "tool")
            if role == "user" and follows_tools and not has_replied and not self.takes_user_after_tool:
                fitted.append({"role": "assistant", "content": ""})
            fitted.append(message | {"role": role})

            if role != "system":
                has_begun = True
            if role == "user":
                has_replied = False
            elif kind_of(message) == "assistant":
                has_replied = True
        return fitted

    def _join_repeats(self, messages: list[Json]) -> list[Json]:
        calls_stand_alone = "call" in self.repeatable_kinds  # if not, they join the assistant's text next to them

        def run_kind(message: Json) -> str:
            return kind_of(message) if calls_stand_alone else message["role"]

        joined: list[Json] = []
        for kind, run in groupby(messages, run_kind):
            if kind in self.repeatable_kinds:
                joined += run
            else:
                joined.append(as_one_message(list(run)))
        return joined


def probe_messages(roles: tuple[str, ...]) -> list[Json]:
    """Each has its own text, to look for in the prompt. The message before a tool's result becomes its call."""
    messages: list[Json] = []
    for index, role in enumerate(roles):
        message = {"role": role, "content": f"probe{index}"}
        if role == "tool":
            messages[-1] |= {"content": "", "tool_calls": [PROBE_CALL]}
            message["tool_call_id"] = PROBE_CALL["id"]
        messages.append(message)
    return messages


def kind_of(message: Json) -> str:
    """Its role, or "call" if it calls tools."""
    return "call" if message.get("tool_calls") else message["role"]


def as_one_message(run: list[Json]) -> Json:
    joined = {key: value for message in run for key, value in message.items()}
    joined["content"] = "\n\n".join(message["content"] for message in run if message["content"])
    if "tool_calls" in joined:
        joined["tool_calls"] = [call for message in run for call in message.get("tool_calls", [])]
    return joined
