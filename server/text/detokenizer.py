"""Tokens to text, one at a time."""

import codecs

from ...model.tokenizer.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character. Control tokens have no text, unless `shown`."""

    def __init__(self, tokenizer: Tokenizer, starts_text: bool, shown: dict[int, str] | None = None) -> None:
        self.tokenizer, self.shown = tokenizer, shown or {}
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.strip_space = starts_text and tokenizer.strips_first_space

    def add(self, token: int) -> str:
        if token in self.tokenizer.control_ids:
            self.strip_space &= token not in self.shown  # a space after a marker is not the text's first
            return self.shown.get(token, "")
        text = self.decoder.decode(self.tokenizer.bytes_of(token))
        if text and self.strip_space:
            self.strip_space = False
            return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        return self.decoder.decode(b"", final=True)


def token_name(piece: bytes) -> str:
    """A token as logprobs show it. One that is not whole UTF-8 is spelled as OpenAI spells it."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
