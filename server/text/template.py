"""Chat templates, rendered as transformers renders them."""

import time
from functools import partial
from typing import Any

import jinja2

from ...model.errors import StartupError
from ...model.tokenizer.tokenizer import Tokenizer
from .jinja import create_environment
from .json_values import Json
from .syntax.call_probe import CallProbe
from .syntax.calls import HERMES, UNSHOWN_FORMATS, with_variants
from .syntax.probe import NAMES, ReplyProbe
from .tool_prompts import completed_tool, with_tools_as_text
from .tool_support import QUESTION, ToolSupport
from .turns import TurnRules

# For a model that has no template of its own. A reply ends where the model starts another turn.
PLAIN = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}\n{% endfor %}Assistant:"
PLAIN_STOPS = ["\nUser:", "\nAssistant:", "\nSystem:", "\nTool:"]
# The same for an encoder-decoder, which has no turns.
PLAIN_WITHOUT_TURNS = "{{ messages | map(attribute='content') | join('\n') }}"

MAX_RENDER_SECONDS = 5  # of a core. Some templates take the square of the number of messages
PARTS_BETWEEN_CLOCK_READS = 100
MAX_REFUSAL_LENGTH = 200
PROBE_TOOLS = [completed_tool({"type": "function", "function": {"name": name}}) for name in NAMES]


class TemplateRefusal(Exception):
    """The template cannot render these messages."""


class ChatTemplate:
    """A model's template, and what trying it out has shown about the messages and tools that it takes."""

    def __init__(self, sources: dict[str, str], tokenizer: Tokenizer, has_turns: bool) -> None:
        self.tokenizer = tokenizer
        self.source = sources.get("default", "")
        self.is_plain = not self.source
        self.stops = PLAIN_STOPS if self.is_plain and has_turns else []

        plain = PLAIN if has_turns else PLAIN_WITHOUT_TURNS
        environment = create_environment()
        try:
            self.template = environment.from_string(self.source or plain)
            self.tool_template = environment.from_string(sources.get("tool_use") or self.source or plain)
        except jinja2.TemplateError as error:
            raise StartupError(f"the chat template is not valid: {error}") from None

        self.no_tools: list[Json] | None = None  # as transformers passes it
        if not self._try([QUESTION], tools=[]):  # Hermes' template for tools always goes through their list
            self.no_tools = []
        self.tools = ToolSupport.probe(self._try)
        self._probe_syntax(sources.get("tool_use", self.source))
        self.rules = self._probe_turn_rules(tools=[])
        self.rules_with_tools = self._probe_turn_rules(PROBE_TOOLS) if self.knows_tools else self.rules

    def _probe_syntax(self, tool_source: str) -> None:
        end_markers = [self.tokenizer.decode([token]) for token in self.tokenizer.ids_of("eos_token")]

        def render(messages: list[Json], add_generation_prompt: bool, tools: list[Json]) -> str:
            return self._try(self.tools.in_its_form(messages), tools, add_generation_prompt)

        with_tools = ReplyProbe(partial(render, tools=PROBE_TOOLS), tool_source, end_markers)
        found = CallProbe(with_tools).find_format() if self.tools.shows_results else None
        if not found and self.tools.lists_tools:
            places = [tool_source] if self.tools.shows_calls else [tool_source, self.tokenizer.added]
            hinted = [known for place in places for marker, known in UNSHOWN_FORMATS.items() if marker in place]
            found = hinted[0] if hinted else None
        self.knows_tools = found is not None
        self.tool_format = with_variants(found, self.tokenizer.added) if found else HERMES

        without_tools = ReplyProbe(partial(render, tools=[]), self.source, end_markers)
        self.channels = without_tools.find_channels(self.tool_format.opener + self.tool_format.before_name)
        self.reasoning_key = without_tools.reasoning_key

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
        if self.knows_tools:
            messages, tools = self.tools.adapt(messages, tools, self.tool_format)
            rules = self.rules_with_tools if tools else self.rules
        else:
            messages, tools = with_tools_as_text(messages, tools), []
            rules = self.rules
        messages = [self._with_its_reasoning_key(message) for message in rules.apply(messages)]
        return self.tools.in_its_form(messages), tools

    def _with_its_reasoning_key(self, message: Json) -> Json:
        thoughts = message.get("reasoning_content")
        if not thoughts:
            return message
        if self.channels.answer and message.get("tool_calls") and message["content"]:
            # Text before a call is no answer, and so has no channel but that of the thoughts.
            return message | {self.reasoning_key: f"{thoughts}\n\n{message['content']}", "content": ""}
        return message | {self.reasoning_key: thoughts}

    def _run(self, messages: list[Json], tools: list[Json], variables: Json, add_generation_prompt: bool = True) -> str:
        template = self.tool_template if tools else self.template
        conversation = {
            "messages": messages,
            "tools": tools or self.no_tools,
            "add_generation_prompt": add_generation_prompt,
        }
        deadline = time.thread_time() + MAX_RENDER_SECONDS
        parts = []
        for part in template.generate(variables | conversation | self.tokenizer.named):
            parts.append(part)
            if len(parts) % PARTS_BETWEEN_CLOCK_READS == 0 and time.thread_time() > deadline:
                raise jinja2.TemplateError(f"it took over {MAX_RENDER_SECONDS} seconds")
        return "".join(parts)

    def _probe_turn_rules(self, tools: list[Json]) -> TurnRules:
        return TurnRules.probe(partial(self._run, tools=tools, variables={}))

    def _try(self, messages: list[Json], tools: list[Json], add_generation_prompt: bool = True) -> str:
        """Empty if the template refuses them."""
        try:
            return self._run(messages, tools, {"enable_thinking": True}, add_generation_prompt)
        except Exception:
            return ""

    def _quote_message(self, message: Json) -> Json:
        quoted = self._quote(message)
        if message["role"] == "assistant":
            # Templates look for the thoughts in a past reply, to take them out, so those markers must stay readable.
            for marker in (self.channels.think, self.channels.think_end):
                if marker and not self.tokenizer.is_control(marker):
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
