"""What a reply may consist of. grammar.py makes the model keep to it, and parser.py takes the reply apart."""

from dataclasses import dataclass, field
from typing import Literal

from .json_values import Json
from .tools import GENERIC, ToolFormat

THINK = "<think>"
THINK_END = "</think>"
PROMPT_END_LENGTH = 100  # enough for a marker and the whitespace after it, without copying a long prompt

# "maybe" if the reply may start with THINK, and "begun" if the prompt has already written it.
Reasoning = Literal["no", "maybe", "begun"]


@dataclass(frozen=True)
class ReplyForm:
    """A reply is reasoning, then content, then tool calls. Any of them may be absent."""

    reasoning: Reasoning = "no"
    schema: Json | None = None  # of the content
    tools: dict[str, Json] = field(default_factory=dict)  # those that may be called, each with its arguments' schema
    tool_format: ToolFormat = GENERIC
    must_call: bool = False
    parallel: bool = True  # whether there may be several calls
    is_strict: bool = False  # whether the content must match its schema in full
    strict_tools: frozenset[str] = frozenset()  # those whose arguments must

    @property
    def calls_only_at_start(self) -> bool:
        """Whether a reply is either content or calls. A string in JSON content may hold what looks like a call."""
        return self.tool_format.only_at_start or self.schema is not None


def reasoning_after(prompt: str) -> Reasoning:
    """A reasoning model's template may open the thoughts itself, or open and close them to switch them off."""
    end = prompt[-PROMPT_END_LENGTH:].rstrip()
    if end.endswith(THINK):
        return "begun"
    if end.endswith(THINK_END):
        return "no"
    return "maybe"
