"""Text to token ids, and each id's bytes. tiktoken encodes GPT-2's vocabulary; tokenizers encodes the rest."""

import json
import os
from itertools import groupby

import tiktoken
import tokenizers
from tiktoken_ext.openai_public import r50k_pat_str

from ..checkpoint.gguf.model import GgufModel
from ..checkpoint.locate import ModelFiles
from .files import GPT2_END, GPT2_NAMED_TOKENS, load_tokenizer_files, named_tokens
from .gguf_tokenizer import load_gguf_tokenizer
from .markers import Markers
from .spec import is_gpt2, read_token_bytes, renamed, strips_first_space

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would spin on the engine's cores


class Tokenizer:
    """A marker, such as <|im_end|>, becomes its token in the text given to `encode`, unless it was `quote`d.

    The markers are the control tokens, which have no text in a reply, and the other added tokens that mark out a chat.
    `templates` is the source of the model's chat templates, which tells those from ordinary words.
    """

    def __init__(self, folder: ModelFiles, templates: str = "") -> None:
        files = load_gguf_tokenizer(folder.metadata) if isinstance(folder, GgufModel) else load_tokenizer_files(folder)
        library, self.config, self._model_configs = files
        self.named = named_tokens(self.config)  # the text of bos_token, eos_token and so on
        spec = json.loads(library.to_str())

        self.token_bytes = read_token_bytes(spec)
        self.added = {token["content"]: token["id"] for token in spec["added_tokens"]}
        self.control_ids = frozenset(token["id"] for token in spec["added_tokens"] if token["special"])
        self.strips_first_space = strips_first_space(spec)
        text_pieces = [piece for token, piece in enumerate(self.token_bytes) if token not in self.control_ids]
        self._lone_bytes = {piece[0] for piece in text_pieces if len(piece) == 1}
        self._alphabet = set(b"".join(text_pieces).decode(errors="ignore"))

        self._markers = Markers(spec["added_tokens"], templates)
        self._library = tokenizers.Tokenizer.from_str(json.dumps(renamed(spec, self._markers.aliases)))
        self._tiktoken = None
        if is_gpt2(spec):
            self._tiktoken = self._build_tiktoken()
            self.named = GPT2_NAMED_TOKENS | self.named
        self._named_ids = {name: library.token_to_id(text) for name, text in self.named.items()}

    def _build_tiktoken(self) -> tiktoken.Encoding:
        end_token = len(self.token_bytes) - 1
        return tiktoken.Encoding(
            "gpt2",
            pat_str=r50k_pat_str,
            mergeable_ranks={piece: token for token, piece in enumerate(self.token_bytes[:end_token])},
            special_tokens={self._markers.aliases[GPT2_END]: end_token},
        )

    def quote(self, text: str) -> str:
        """Mark a user's text so that it stays text, whatever is built around it before `encode`."""
        return self._markers.quote(text)

    def unquote(self, text: str) -> str:
        return self._markers.unquote(text)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        aliased = self._markers.alias(text)
        return self.encode_text(self._markers.unquote(aliased), add_special_tokens)

    def encode_text(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Like `encode`, but a marker in the text is only text."""
        if self._tiktoken:
            return self._tiktoken.encode(text, allowed_special="all")
        # The library lets other threads run only during its batch calls.
        [encoding] = self._library.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def detokenize(self, tokens: list[int]) -> str:
        """A whole text, as the tokenizer's own decoder joins it."""
        [text] = self._library.decode_batch([tokens], skip_special_tokens=False)
        return self._markers.unalias(text)

    def decode(self, tokens: list[int]) -> str:
        """The tokens' bytes as they are, with no space put in or taken off."""
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    def bytes_of(self, token: int) -> bytes:
        """A model's vocabulary may be padded past its tokenizer's."""
        return self.token_bytes[token] if token < len(self.token_bytes) else b""

    def lacks(self, character: str) -> bool:
        """Whether the model has no way to write it, either byte by byte or within a token."""
        return not self._lone_bytes.issuperset(character.encode()) and character not in self._alphabet

    def is_control(self, text: str) -> bool:
        return self.added.get(text) in self.control_ids

    def split_at_controls(self, text: str) -> list[str | int]:
        """The id of each control token in a template's own text, and the text between them."""
        parts: list[str | int] = []
        for are_controls, run in groupby(filter(None, self._markers.split(text)), self.is_control):
            pieces = list(run)
            parts += [self.added[marker] for marker in pieces] if are_controls else ["".join(pieces)]
        return parts

    def ids_of(self, name: str) -> list[int]:
        """Every id that the model's files give for bos_token, eos_token or the like."""
        given = [self._named_ids.get(name)]
        for config in self._model_configs:
            value = config.get(f"{name}_id")
            given += value if isinstance(value, list) else [value]
        valid = [token for token in given if isinstance(token, int) and 0 <= token < len(self.token_bytes)]
        return list(dict.fromkeys(valid))
