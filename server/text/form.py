"""What a reply may consist of. grammar.py makes the model keep to it, and parser.py takes the reply apart."""

from dataclasses import dataclass, field
from typing import Literal

from .tools import GENERIC, Json, ToolFormat

THINK, THINK_END = "<think>", "</think>"


@dataclass(frozen=True)
class ReplyForm:
    """Reasoning, then content, then calls."""

    reasoning: Literal["no", "maybe", "begun"] = "no"
    schema: Json | None = None  # of the content
    tools: dict[str, Json] = field(default_factory=dict)  # those that may be called, each with its arguments' schema
    tool_format: ToolFormat = GENERIC
    must_call: bool = False
    parallel: bool = True
    is_strict: bool = False  # whether the content must match its schema in full
    strict_tools: frozenset[str] = frozenset()  # likewise

    @property
    def calls_only_at_start(self) -> bool:
        return self.tool_format.only_at_start or self.schema is not None


def reasoning_after(prompt: str) -> Literal["no", "maybe", "begun"]:
    """A reasoning model's template may open the thoughts itself, or open and close them to switch them off."""
    end = prompt[-100:].rstrip()
    return "begun" if end.endswith(THINK) else "no" if end.endswith(THINK_END) else "maybe"
