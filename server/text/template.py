"""Chat templates, rendered as transformers renders them."""

import time
from functools import partial
from typing import Any

import jinja2

from ...model.errors import StartupError
from ...model.tokenizer.tokenizer import Tokenizer
from .form import THINK, THINK_END
from .jinja import create_environment
from .json_values import Json
from .tool_prompts import completed_tool, with_calls_as_text, with_short_ids, with_tools_as_text
from .tools import find_tool_format
from .turns import PROBE_CALL, TurnRules, probe_messages

# For a model that has no template of its own. A reply ends where the model starts another turn.
PLAIN = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}\n{% endfor %}Assistant:"
PLAIN_STOPS = ["\nUser:", "\nAssistant:", "\nSystem:", "\nTool:"]
# The same for an encoder-decoder, which has no turns.
PLAIN_WITHOUT_TURNS = "{{ messages | map(attribute='content') | join('\n') }}"

MAX_RENDER_SECONDS = 5  # of a core. Some templates take the square of the number of messages
PARTS_BETWEEN_CLOCK_READS = 100
MAX_REFUSAL_LENGTH = 200

# Two valid tools that some templates fail on: one has no optional field, and one has a list of types.
BARE_TOOL = {"type": "function", "function": {"name": "probe"}}
NULLABLE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "",
        "parameters": {"type": "object", "properties": {"probe": {"type": ["string", "null"]}}},
    },
}


class TemplateRefusal(Exception):
    """The template cannot render these messages."""


class ChatTemplate:
    """A model's template, and what trying it out has shown about the messages and tools that it takes."""

    def __init__(self, sources: dict[str, str], tokenizer: Tokenizer, has_turns: bool) -> None:
        self.tokenizer = tokenizer
        self.source = sources.get("default", "")
        self.tool_format = find_tool_format(sources.get("tool_use", self.source))
        self.reasons = THINK_END in self.source
        self.is_plain = not self.source
        self.stops = PLAIN_STOPS if self.is_plain and has_turns else []

        plain = PLAIN if has_turns else PLAIN_WITHOUT_TURNS
        environment = create_environment()
        try:
            self.template = environment.from_string(self.source or plain)
            self.tool_template = environment.from_string(sources.get("tool_use") or self.source or plain)
        except jinja2.TemplateError as error:
            raise StartupError(f"the chat template is not valid: {error}") from None

        self.rules = self._probe_turn_rules(tools=[])
        self.rules_with_tools = self.rules
        if self.tool_format.is_native:
            self.rules_with_tools = self._probe_turn_rules(tools=[completed_tool(BARE_TOOL)])
        self.shows_calls = self._shows_calls()
        self.takes_any_tool = self._takes_tools([BARE_TOOL, NULLABLE_TOOL])

    def render(self, messages: list[Json], tools: list[Json] | None = None, variables: Json | None = None) -> str:
        """The prompt, for `Tokenizer.encode`. Only the template's own markers become control tokens there."""
        messages = [self._quote_message(message) for message in messages]
        messages, tools = self._adapt(messages, self._quote(tools or []))
        try:
            return self._run(messages, tools, self._quote(variables or {}))
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateRefusal(self.tokenizer.unquote(str(error))[:MAX_REFUSAL_LENGTH]) from None

    def _adapt(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """The messages and tools, in a form that this template takes."""
        if not self.tool_format.is_native:
            return self.rules.apply(with_tools_as_text(messages, tools)), []
        if self.tool_format.id_length:
            messages = [with_short_ids(message, self.tool_format.id_length) for message in messages]
        if not self.shows_calls:
            messages = [with_calls_as_text(message) for message in messages]
        if not self.takes_any_tool:
            tools = [completed_tool(tool) for tool in tools]
        rules = self.rules_with_tools if tools else self.rules
        return rules.apply(messages), tools

    def _run(self, messages: list[Json], tools: list[Json], variables: Json) -> str:
        template = self.tool_template if tools else self.template
        conversation = {"messages": messages, "tools": tools or None, "add_generation_prompt": True}
        deadline = time.thread_time() + MAX_RENDER_SECONDS
        parts = []
        for part in template.generate(variables | conversation | self.tokenizer.named):
            parts.append(part)
            if len(parts) % PARTS_BETWEEN_CLOCK_READS == 0 and time.thread_time() > deadline:
                raise jinja2.TemplateError(f"it took over {MAX_RENDER_SECONDS} seconds")
        return "".join(parts)

    def _probe_turn_rules(self, tools: list[Json]) -> TurnRules:
        return TurnRules.probe(partial(self._run, tools=tools, variables={}))

    def _shows_calls(self) -> bool:
        """SmolLM3's template lists the tools and shows their results, but leaves the calls out."""
        messages = probe_messages(("user", "assistant", "tool"))
        try:
            text = self._run(messages, [completed_tool(BARE_TOOL)], variables={})
        except Exception:  # its own error will reach the client
            return True
        return PROBE_CALL["function"]["name"] in text

    def _takes_tools(self, tools: list[Json]) -> bool:
        try:
            self._run([{"role": "user", "content": "Hi"}], tools, variables={})
        except Exception:
            return False
        return True

    def _quote_message(self, message: Json) -> Json:
        quoted = self._quote(message)
        if message["role"] == "assistant":
            # Templates look for the thoughts in a past reply, to take them out, so those markers must stay readable.
            for marker in (THINK, THINK_END):
                if not self.tokenizer.is_control(marker):
                    quoted["content"] = quoted["content"].replace(self.tokenizer.quote(marker), marker)
        return quoted

    def _quote(self, value: Any) -> Any:
        """A copy in which every string is quoted, so that a marker which a client typed stays text."""
        if isinstance(value, str):
            return self.tokenizer.quote(value)
        if isinstance(value, dict):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._quote(item) for item in value]
        return value
