"""What a template does with tools, calls and results, found by trying it, and how to make up for what it lacks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from .json_values import Json
from .syntax.calls import ToolFormat
from .syntax.probe import NAMES, assistant, calls_of
from .tool_prompts import (
    completed_tool,
    with_arguments_as_text,
    with_calls_as_text,
    with_instructions,
    with_one_call_a_turn,
    with_short_ids,
)

Render = Callable[[list[Json], list[Json]], str]  # of messages and tools; empty if the template refuses them

QUESTION = {"role": "user", "content": "Hi"}
RESULT = "probe_result"
LISTED_NAME = "probe_listed"
# Two valid tools that some templates fail on: one has no optional field, and one has a list of types.
BARE_TOOL = {"type": "function", "function": {"name": LISTED_NAME}}
NULLABLE_TOOL = {
    "type": "function",
    "function": {
        "name": LISTED_NAME,
        "description": "",
        "parameters": {"type": "object", "properties": {"probe": {"type": ["string", "null"]}}},
    },
}


@dataclass(frozen=True)
class ToolSupport:
    lists_tools: bool = False
    takes_any_tool: bool = False
    shows_calls: bool = False
    shows_several_calls: bool = False  # of one turn
    shows_results: bool = False
    demands_short_ids: bool = False
    wants_text_arguments: bool = False
    wants_null_content: bool = False  # beside calls. DeepSeek's gives empty content a turn of its own

    @staticmethod
    def probe(render: Render) -> ToolSupport:
        tools = [completed_tool(BARE_TOOL)]

        @cache
        def exchange(support: ToolSupport, num_calls: int = 1, id_suffix: str = "") -> str:
            calls = [call | {"id": call["id"] + id_suffix} for call in calls_of({"key": 1}, num_calls)]
            results = [{"role": "tool", "content": RESULT, "tool_call_id": call["id"]} for call in calls]
            return render(support.in_its_form([QUESTION, assistant(tool_calls=calls), *results]), tools)

        support = ToolSupport()
        if not exchange(support) or "{'key': 1}" in exchange(support):
            support = ToolSupport(wants_text_arguments=bool(exchange(ToolSupport(wants_text_arguments=True))))
        text = exchange(support)
        with_null = exchange(replace(support, wants_null_content=True))
        return replace(
            support,
            lists_tools=LISTED_NAME in render([QUESTION], tools),
            takes_any_tool=bool(render([QUESTION], [BARE_TOOL, NULLABLE_TOOL])),
            shows_calls=NAMES[0] in text,
            shows_several_calls=NAMES[1] in exchange(support, num_calls=2),
            shows_results=RESULT in text,
            demands_short_ids=bool(text) and not exchange(support, id_suffix="_longer"),
            wants_null_content=NAMES[0] in with_null and len(with_null) < len(text),
        )

    def adapt(self, messages: list[Json], tools: list[Json], tool_format: ToolFormat) -> tuple[list[Json], list[Json]]:
        """So that the template loses none of them."""
        if self.demands_short_ids:
            messages = list(map(with_short_ids, messages))
        if not self.shows_calls:
            messages = [with_calls_as_text(message, tool_format) for message in messages]
        elif not self.shows_several_calls:
            messages = with_one_call_a_turn(messages)
        if tools and not self.lists_tools:
            return with_instructions(messages, tools, tool_format), []
        return messages, tools if self.takes_any_tool else list(map(completed_tool, tools))

    def in_its_form(self, messages: list[Json]) -> list[Json]:
        """The very last change, because no other could read the messages afterwards."""
        if self.wants_text_arguments:
            messages = list(map(with_arguments_as_text, messages))
        if self.wants_null_content:
            messages = [
                message | {"content": message["content"] or None} if message.get("tool_calls") else message
                for message in messages
            ]
        return messages
