"""Chat templates, rendered as transformers renders them."""

import json
import time
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...model.checkpoint.folder import MORE_TEMPLATES, Folder, read_json, read_text
from ...model.errors import StartupError
from ...model.tokenizer.files import read_tokenizer_config
from ...model.tokenizer.tokenizer import Tokenizer
from .form import THINK, THINK_END
from .tools import Json, find_tool_format
from .turns import TurnRules, complete_tools

# For a model that has no template of its own. A reply ends where the model starts another turn.
PLAIN = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}\n{% endfor %}Assistant:"
JOINED = "{{ messages | map(attribute='content') | join('\n') }}"  # for an encoder-decoder, which has no turns
PLAIN_STOPS = ["\nUser:", "\nAssistant:", "\nSystem:", "\nTool:"]
MOST_SECONDS = 5  # of a core. Some templates take the square of the number of messages
BARE_TOOL = {"type": "function", "function": {"name": "probe"}}
NULLABLE = {"type": "object", "properties": {"probe": {"type": ["string", "null"]}}}
NULLABLE_TOOL = {"type": "function", "function": {"name": "probe", "description": "", "parameters": NULLABLE}}


class TemplateRefusal(Exception):
    """The template cannot render these messages."""


class ChatTemplate:
    def __init__(self, sources: dict[str, str], tokenizer: Tokenizer, has_turns: bool) -> None:
        self.tokenizer = tokenizer
        self.source = sources.get("default", "")
        self.tool_format = find_tool_format(sources.get("tool_use", self.source))
        self.reasons = THINK_END in self.source
        self.is_plain = not self.source
        plain = PLAIN if has_turns else JOINED
        self.stops = PLAIN_STOPS if self.is_plain and plain == PLAIN else []
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
        )
        environment.filters["tojson"] = to_json
        environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            self.template = environment.from_string(self.source or plain)
            self.tool_template = environment.from_string(sources.get("tool_use") or self.source or plain)
        except jinja2.TemplateError as error:
            raise StartupError(f"the chat template is not valid: {error}") from None
        self.rules = TurnRules.of(partial(self._render, tools=[], variables={}))
        self.tool_rules = self.rules
        if self.tool_format.is_native:
            self.tool_rules = TurnRules.of(partial(self._render, tools=complete_tools([BARE_TOOL]), variables={}))
        try:
            self._render([{"role": "user", "content": "Hi"}], [BARE_TOOL, NULLABLE_TOOL], {})
            self.takes_any_tool = True
        except Exception:
            self.takes_any_tool = False

    def render(self, messages: list[Json], tools: list[Json] | None = None, variables: Json | None = None) -> str:
        """The prompt, for `Tokenizer.encode`. Only the template's own control tokens are live in it."""
        messages, tools = self.tool_format.adapt(list(map(self._quote_message, messages)), self._quote(tools or []))
        messages = (self.tool_rules if tools else self.rules).apply(messages)
        tools = tools if self.takes_any_tool else complete_tools(tools)
        try:
            return self._render(messages, tools, self._quote(variables or {}))
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateRefusal(self.tokenizer.unquote(str(error))[:200]) from None

    def _render(self, messages: list[Json], tools: list[Json], variables: Json) -> str:
        given = variables | {"messages": messages, "tools": tools or None, "add_generation_prompt": True}
        parts, deadline = [], time.thread_time() + MOST_SECONDS
        for part in (self.tool_template if tools else self.template).generate(given | self.tokenizer.named):
            parts.append(part)
            if len(parts) % 100 == 0 and time.thread_time() > deadline:
                refuse(f"it took over {MOST_SECONDS} seconds")
        return "".join(parts)

    def _quote_message(self, message: Json) -> Json:
        quoted = self._quote(message)
        if message["role"] == "assistant":  # templates look for the thoughts in a past reply, to take them out
            for marker in (THINK, THINK_END):
                if not self.tokenizer.is_control(marker):
                    quoted["content"] = quoted["content"].replace(self.tokenizer.quote(marker), marker)
        return quoted

    def _quote(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._quote(item) for item in value]
        return self.tokenizer.quote(value) if isinstance(value, str) else value


def read_sources(folder: Folder, replacement: Path | None = None) -> dict[str, str]:
    """A model may have several templates, by name."""
    if replacement:
        if "{" not in (source := read_text(replacement.expanduser())):
            raise StartupError(f"{replacement} is not a Jinja template")
        return {"default": source}
    files = {path.stem: path for path in (folder / MORE_TEMPLATES).glob("*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    source = (read_json(folder / "chat_template.json") | read_tokenizer_config(folder)).get("chat_template") or ""
    if isinstance(source, dict):
        return source
    return {entry["name"]: entry["template"] for entry in source} if isinstance(source, list) else {"default": source}


class GenerationTag(Extension):
    """{% generation %} marks text for training, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
