"""What a reply may consist of. grammar.py makes the model keep to it, and parser.py takes the reply apart."""

from dataclasses import dataclass, field

from .json_values import Json
from .schema.value_types import KeyTypes
from .syntax.calls import HERMES, ToolFormat
from .syntax.channels import Channels, Reasoning


@dataclass(frozen=True)
class ReplyForm:
    """A reply is reasoning, then content, then tool calls. Any of them may be absent."""

    reasoning: Reasoning = "no"
    schema: Json | None = None  # of the content
    tools: dict[str, Json] = field(default_factory=dict)  # those that may be called, each with its arguments' schema
    tool_format: ToolFormat = HERMES
    channels: Channels = field(default_factory=Channels)
    must_call: bool = False
    parallel: bool = True  # whether there may be several calls
    is_strict: bool = False  # whether the content must match its schema in full
    strict_tools: frozenset[str] = frozenset()  # those whose arguments must
    call_ids: tuple[str, ...] = ()  # for each call that there may be, if the format writes them
    limits_reasoning: bool = False  # which takes a grammar, even for free text
    _key_types: dict[str, KeyTypes] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def is_free_text(self) -> bool:
        return not self.tools and self.schema is None and not self.limits_reasoning

    @property
    def tool_formats(self) -> list[ToolFormat]:
        """A variant is there so that a model can choose to call. One that must call writes as its template does."""
        return [self.tool_format] if self.must_call else [self.tool_format, *self.tool_format.variants]

    @property
    def calls_only_at_start(self) -> bool:
        """Whether a reply is either content or calls. A string in JSON content may hold what looks like a call."""
        return not self.tool_format.tag or self.schema is not None or bool(self.channels.answer)

    def call_id(self, index: int) -> str:
        return self.call_ids[index] if index < len(self.call_ids) else ""

    def key_types(self, tool: str) -> KeyTypes:
        """Writing the grammar works them out, so the parser never does on the event loop."""
        if tool not in self._key_types:
            self._key_types[tool] = KeyTypes(self.tools[tool])
        return self._key_types[tool]
