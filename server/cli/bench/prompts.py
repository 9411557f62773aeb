"""The prompts that `redpoll bench` sends."""

import json
from pathlib import Path
from typing import Any

from ..http_client import Refused

Messages = list[dict[str, Any]]

TOPICS = ["how birds migrate", "why bread rises", "what a compiler does", "how tides work", "the rules of chess"]
FORMS = ["Explain {}.", "Write a short story about {}.", "List five common mistakes about {}.", "Teach a child {}."]


def read_prompts(path: Path | None) -> list[Messages]:
    if path is None:
        return [as_messages(form.format(topic)) for form in FORMS for topic in TOPICS]
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise Refused(f"cannot read {path} as UTF-8 text: {error}") from None
    is_json, prompts = path.suffix.lower() in (".jsonl", ".ndjson", ".json"), []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                prompts.append(as_messages(json.loads(line) if is_json else line.strip()))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Refused(f"line {number} of {path} is not a JSON object with text, prompt or messages") from None
    if not prompts:
        raise Refused(f"{path} holds no prompts")
    return prompts


def as_messages(entry: Any) -> Messages:
    given = entry if isinstance(entry, str) else entry.get("messages") or entry.get("prompt") or entry["text"]
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not all(isinstance(message["content"], str) for message in messages):
        raise TypeError
    return messages
