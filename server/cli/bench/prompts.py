"""The prompts that `redpoll bench` sends: its own, or those in a user's file."""

import json
import secrets
from importlib.resources import files
from pathlib import Path
from typing import Any

from ..http_client import Refused

Message = dict[str, Any]
Messages = list[Message]

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DOCUMENT_LENGTH = 3000  # characters
SHORTEST_PARAGRAPH = 200  # characters. In Python's manual, shorter ones are mostly headings and lead-ins to code


def built_in_questions() -> list[str]:
    """Enough for three rounds of every workload. A server that had seen one before could guess from its last reply."""
    return files(__package__).joinpath("questions.txt").read_text("utf-8").splitlines()


def built_in_documents() -> list[str]:
    """The prose of the language reference that comes with Python, cut into equal lengths."""
    from pydoc_data.topics import topics  # not at the top: it is large, and every `redpoll` command imports this module

    paragraphs = [paragraph for topic in topics.values() for paragraph in topic.split("\n\n")]
    unwrapped = [" ".join(paragraph.split()) for paragraph in paragraphs if is_prose(paragraph)]
    text = "\n\n".join(dict.fromkeys(unwrapped))  # topics repeat each other, and a repeat is easy to guess
    starts = range(0, len(text) - DOCUMENT_LENGTH, DOCUMENT_LENGTH)
    return [text[start : start + DOCUMENT_LENGTH] for start in starts]


def is_prose(paragraph: str) -> bool:
    """The manual indents its code and lists, and starts a table with a border."""
    is_indented = any(line.startswith(" ") for line in paragraph.splitlines())
    return len(paragraph) >= SHORTEST_PARAGRAPH and paragraph[0].isalpha() and not is_indented


def with_random_tag(text: str) -> str:
    """A number in front keeps a text out of every prefix cache, even if an earlier round or run sent it."""
    return f"{secrets.randbelow(10_000)}. {text}"


def user_message(text: str) -> Message:
    return {"role": "user", "content": text}


def read_prompts(path: Path | None) -> list[Messages]:
    """A prompt for each line that is not blank. With no file, the built-in questions."""
    if path is None:
        return [[user_message(question)] for question in built_in_questions()]
    try:
        lines = path.read_text("utf-8-sig").split("\n")  # splitlines() would also cut at U+2028, which JSON may hold
    except (OSError, UnicodeError) as error:
        raise Refused(f"cannot read {path} as UTF-8 text: {error}") from None
    is_json = path.suffix.lower() in JSON_SUFFIXES
    prompts = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            prompts.append(as_messages(json.loads(line) if is_json else line.strip()))
        except (ValueError, LookupError, TypeError, AttributeError):
            problem = "is not a JSON object with text, prompt, messages or turns"
            raise Refused(f"line {number} of {path} {problem}") from None
    if not prompts:
        raise Refused(f"{path} holds no prompts")
    return prompts


def as_messages(entry: Any) -> Messages:
    prompt = entry if isinstance(entry, str) else prompt_in(entry)
    if isinstance(prompt, str):
        return [user_message(prompt)]
    if not all(isinstance(message["content"], str) for message in prompt):
        raise TypeError
    return prompt


def prompt_in(record: dict[str, Any]) -> Any:
    for key in ("messages", "prompt"):
        if record.get(key):
            return record[key]
    if "text" in record:
        return record["text"]
    first_turn, *_ = record["turns"]  # as Spec-Bench writes a question and its follow-ups
    return first_turn
