"""Our tokenizer in the form that llguidance wants, so that the two agree on which tokens are text."""

from functools import cached_property

from ...model.tokenizer.tokenizer import Tokenizer

MAX_SPELLED_TOKEN_BYTES = 16


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer = tokenizer
        self.end_tokens = [token for token in tokenizer.ids_of("eos_token") if token < size] or [0]
        # SentencePiece would put a space at the start of a text, so a piece is encoded after something else.
        self.lead_in = "\n" if tokenizer.strips_first_space else ""
        self.num_lead_in_tokens = len(tokenizer.encode_text(self.lead_in))

        # llguidance reads these four by name.
        self.tokens = [tokenizer.bytes_of(token) for token in range(size)]
        self.special_token_ids = [token for token in tokenizer.control_ids if token < size]
        self.eos_token_id = self.end_tokens[0]
        self.bos_token_id = None

    def __call__(self, piece: bytes) -> list[int]:
        """The tokens for a piece of text that a grammar forces."""
        # A marker that is no control token has a token too, and the model knows it only by that.
        for encode in (self.tokenizer.encode, self.tokenizer.encode_text):
            tokens = encode(self.lead_in + piece.decode())[self.num_lead_in_tokens :]
            if self._spells_exactly(tokens, piece):
                return tokens
        return self._spell_greedily(piece)

    def _spells_exactly(self, tokens: list[int], piece: bytes) -> bool:
        """A tokenizer may normalize text, drop a character, or give tokens that a reply cannot hold."""
        if not self.tokenizer.control_ids.isdisjoint(tokens):
            return False
        if max(tokens, default=0) >= len(self.tokens):
            return False
        return b"".join(self.tokens[token] for token in tokens) == piece

    def _spell_greedily(self, piece: bytes) -> list[int]:
        """Take the longest token that fits, again and again, until the piece ends or none does."""
        tokens = []
        start = 0
        while start < len(piece):
            token = self._longest_token_starting(piece[start : start + MAX_SPELLED_TOKEN_BYTES])
            if token is None:
                break
            tokens.append(token)
            start += len(self.tokens[token])
        return tokens

    def _longest_token_starting(self, text: bytes) -> int | None:
        for length in range(len(text), 0, -1):
            if text[:length] in self._text_tokens:
                return self._text_tokens[text[:length]]
        return None

    @cached_property
    def _text_tokens(self) -> dict[bytes, int]:
        return {text: token for token, text in enumerate(self.tokens) if token not in self.tokenizer.control_ids}
