"""Chat templates, rendered as transformers renders them."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from redpoll.model.errors import StartupError
from redpoll.model.files import read_json
from redpoll.model.tokenizer import Tokenizer
from redpoll.server.text.form import THINK_END
from redpoll.server.text.tools import Json, find_tool_format

# For a model that has no template of its own. A reply ends where the model starts another turn.
PLAIN = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}\n{% endfor %}Assistant:"
JOINED = "{{ messages | map(attribute='content') | join('\n') }}"  # for an encoder-decoder, which has no turns
PLAIN_STOPS = ["\nUser:", "\nAssistant:", "\nSystem:", "\nTool:"]


class TemplateRefusal(Exception):
    """The template cannot render these messages."""


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        sources = read_sources(folder, tokenizer.config)
        self.source = sources.get("default", "")
        self.tool_format = find_tool_format(sources.get("tool_use", self.source))
        self.reasons = THINK_END in self.source
        self.is_plain = not self.source
        plain = JOINED if read_json(folder / "config.json").get("model_type") == "t5" else PLAIN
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
            raise StartupError(f"the model's chat template is not valid: {error}") from None

    def render(self, messages: list[Json], tools: list[Json] | None = None, variables: Json | None = None) -> str:
        """The prompt, for `Tokenizer.encode`. Only the template's own control tokens are live in it."""
        messages, tools = self.tool_format.adapt(messages, tools or [])
        given = self._quote(
            (variables or {}) | {"messages": messages, "tools": tools or None, "add_generation_prompt": True}
        )
        try:
            return (self.tool_template if tools else self.template).render(given | self.tokenizer.named)
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateRefusal(self.tokenizer.unquote(str(error))[:200]) from None

    def _quote(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._quote(item) for item in value]
        return self.tokenizer.quote(value) if isinstance(value, str) else value


def read_sources(folder: Path, tokenizer_config: Json) -> dict[str, str]:
    """A model may have several templates, by name."""
    if (path := folder / "chat_template.jinja").exists():
        return {"default": path.read_text("utf-8-sig")}
    source = (read_json(folder / "chat_template.json") | tokenizer_config).get("chat_template") or ""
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
