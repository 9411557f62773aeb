"""Markers are the added tokens that mark out a chat, such as <|im_end|>. A client's text must never become one.

So a marker has two more spellings, each holding a secret that no client can know:

    its alias   the only name by which the encoders know the token
    its quote   stands for a marker that a client typed, while a template builds the prompt around it

Before encoding, each marker that is still spelled out becomes its alias, and each quote becomes plain text again.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Any

MATCHES_NOTHING = "(?!)"
SPECIAL_PREFIXES = ("<|", "<｜")  # the second, with a full-width bar, is DeepSeek's


class Markers:
    def __init__(self, added_tokens: list[dict[str, Any]], templates: str) -> None:
        ids = {token["content"]: token["id"] for token in added_tokens if is_marker(token, templates)}
        secret = secrets.token_hex(8)
        self.aliases = {text: f"<{secret}:{token}>" for text, token in ids.items()}
        # Only letters and digits, which a template's filters, such as tojson, leave alone.
        self._quotes = {text: f"q{secret}x{token}x" for text, token in ids.items()}
        self._texts = {token["id"]: token["content"] for token in added_tokens}
        self._marker_pattern = re.compile(f"({any_of(ids) or MATCHES_NOTHING})")
        self._alias_pattern = re.compile(f"<{secret}:([0-9]+)>")
        self._quote_pattern = re.compile(f"q{secret}x([0-9]+)x")

    def quote(self, text: str) -> str:
        return self._marker_pattern.sub(lambda match: self._quotes[match[0]], text)

    def unquote(self, text: str) -> str:
        return self._quote_pattern.sub(self._spell, text)

    def alias(self, text: str) -> str:
        return self._marker_pattern.sub(lambda match: self.aliases[match[0]], text)

    def unalias(self, text: str) -> str:
        return self._alias_pattern.sub(self._spell, text)

    def split(self, text: str) -> list[str]:
        """Every other part is a marker, from the second on."""
        return self._marker_pattern.split(text)

    def _spell(self, match: re.Match[str]) -> str:
        return self._texts[int(match[1])]


def is_marker(token: dict[str, Any], templates: str) -> bool:
    """Other added tokens are ordinary text: words, or runs of whitespace."""
    text = token["content"]
    if len(text) < 2:  # there may be no other way to spell it
        return False
    if token["special"] or text.startswith(SPECIAL_PREFIXES):
        return True
    has_bracket = "<" in text or "[" in text
    return has_bracket and text in templates


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest that matches. It is a trie, because a vocabulary can have thousands of markers."""
    ordered = sorted(texts)
    branches = []
    for first_character, group in groupby(filter(None, ordered), lambda text: text[0]):
        branches.append(re.escape(first_character) + any_of(text[1:] for text in group))
    if "" in ordered:  # a text ends here. It goes last, so that longer ones are tried first
        branches.append("")
    if len(branches) > 1:
        return f"(?:{'|'.join(branches)})"
    return "".join(branches)
