"""Tokens to text, one at a time."""

import codecs

from ...model.tokenizer.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character.

    `starts_text` is false if the tokens continue a prompt, so that a space before the first word is a real one.
    A control token has no text, unless `shown` gives it one.
    """

    def __init__(self, tokenizer: Tokenizer, starts_text: bool, shown: dict[int, str] | None = None) -> None:
        self.tokenizer = tokenizer
        self.shown = shown or {}
        self.decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.strips_next_space = starts_text and tokenizer.strips_first_space

    def add(self, token: int) -> str:
        if token in self.tokenizer.control_ids:
            if token not in self.shown:
                return ""
            self.strips_next_space = False  # a space after a marker is not the text's first
            return self.shown[token]
        text = self.decoder.decode(self.tokenizer.bytes_of(token))
        if text and self.strips_next_space:
            self.strips_next_space = False
            return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        """A replacement character, if the last token left a character unfinished."""
        return self.decoder.decode(b"", final=True)


def token_name(piece: bytes) -> str:
    """A token as logprobs show it. One that is not whole UTF-8 is spelled as OpenAI spells it."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
