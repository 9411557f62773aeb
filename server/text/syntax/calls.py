"""How a model writes its tool calls, and the few ways that no template shows."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from ..json_values import Json
from .notation import JSON_LITERALS, PYTHON_CONSTANTS, Literals, Parameters

ID = "\0"  # stands for a call's id in the text around it
ID_LENGTH = 9  # as Mistral's templates demand
MAX_CALLS = 16  # in a reply
TAG = re.compile(r"<[^<>\s=]+>|\[/?[A-Z_]+\]")  # such as <tool_call> or [ARGS]


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """The fixed text around the tools' names and their arguments. Any of it may hold control tokens.

    calls:  opener CALL separator CALL closer
    a call: before_name NAME after_name ARGUMENTS after_arguments
    """

    opener: str = ""
    before_name: str
    after_name: str
    after_arguments: str
    separator: str | None  # None if a turn can hold only one call
    closer: str = ""
    parameters: Parameters | None = None  # None if the arguments are one JSON object
    variants: tuple[ToolFormat, ...] = ()  # that the model may write too, though its template never does

    @property
    def tag(self) -> str:
        """The one that the calls start with. With none, their start could also be ordinary prose."""
        match = TAG.match(self.opener + self.before_name)
        return match[0] if match else ""

    @property
    def has_ids(self) -> bool:
        return ID in self.before_name + self.after_name + self.after_arguments

    def head(self, name: str, call_id: str) -> str:
        """A call, up to its arguments."""
        return (self.before_name + name + self.after_name).replace(ID, call_id)

    def tail(self, call_id: str) -> str:
        return self.after_arguments.replace(ID, call_id)

    def write(self, calls: list[Json]) -> str:
        """They are as a template takes them."""
        written = []
        for call in calls:
            function = call["function"]
            head = self.head(function["name"], call["id"])
            written.append(head + self.write_arguments(function["arguments"]) + self.tail(call["id"]))
        return self.opener + (self.separator or "").join(written) + self.closer

    def write_arguments(self, arguments: Any) -> str:
        if self.parameters and isinstance(arguments, dict):
            return self.parameters.write(arguments)
        return JSON_LITERALS.write(arguments)

    def fixed_texts(self) -> list[str]:
        texts = [self.opener, self.before_name, self.after_name, self.after_arguments, self.separator, self.closer]
        return [*filter(None, texts), *(self.parameters.fixed_texts() if self.parameters else [])]


HERMES = ToolFormat(
    before_name='<tool_call>\n{"name": "',
    after_name='", "arguments": ',
    after_arguments="}\n</tool_call>",
    separator="\n",
)
GRANITE = replace(
    HERMES, opener="<|tool_call|>[", before_name='{"name": "', after_arguments="}", separator=", ", closer="]"
)
PYTHON_LITERALS = Literals(constants=PYTHON_CONSTANTS)
LFM2 = ToolFormat(
    opener="<|tool_call_start|>[",
    before_name="",
    after_name="(",
    after_arguments=")",
    separator=", ",
    closer="]<|tool_call_end|>",
    parameters=Parameters("", "=", "", ", ", PYTHON_LITERALS, PYTHON_LITERALS, PYTHON_LITERALS),
)
# For a template that lists the tools but leaves the calls out, by a marker in its source or the vocabulary.
UNSHOWN_FORMATS = {
    "<|tool_list_start|>": LFM2,
    "<|tool_call_start|>": LFM2,
    "<|tool_call|>": GRANITE,
    "<tool_call>": HERMES,
}

PYTHON_TAG = "<|python_tag|>"
CHANNEL = "<|channel|>"


def with_variants(shown: ToolFormat, added_tokens: dict[str, int]) -> ToolFormat:
    """Two families are trained to write a call in a way that their templates do not."""
    variants = []
    if PYTHON_TAG in added_tokens and not shown.tag:  # Llama 3
        variants.append(replace(shown, opener=PYTHON_TAG + shown.opener))
    if shown.after_name.startswith(CHANNEL):  # gpt-oss names the channel before the recipient
        before_name = f"{CHANNEL}commentary{shown.opener}{shown.before_name}"
        for kind in ("<|constrain|>json", "json"):
            variants.append(replace(shown, opener="", before_name=before_name, after_name=f" {kind}<|message|>"))
    return replace(shown, variants=tuple(variants))
