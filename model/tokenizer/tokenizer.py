"""Text to token ids, and each id's bytes. tiktoken encodes GPT-2's vocabulary; tokenizers encodes the rest."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Any

import tiktoken
import tokenizers
from tiktoken_ext.openai_public import r50k_pat_str

from ..checkpoint.folder import Folder, read_json
from .files import GPT2_END, load_library_tokenizer, named_tokens, read_tokenizer_config

GPT2_DIGEST = "466832fd55dd9c3f008645f08ab0a00b3ff4a0e034a7edb40839627eb84482ea"  # of its vocabulary and merges
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would spin on the engine's cores


class Tokenizer:
    """Markers, such as <|im_end|>, are live in the text given to `encode` unless it was `quote`d.

    They are the control tokens, which have no text in a reply, and the other added tokens that mark out a chat.
    """

    def __init__(self, folder: Folder, templates: str = "") -> None:
        self.config = read_tokenizer_config(folder)
        self.named = named_tokens(self.config)
        self._model_configs = [read_json(folder / name) for name in ("generation_config.json", "config.json")]
        library = load_library_tokenizer(folder, self.config)
        spec = json.loads(library.to_str())
        self.token_bytes = read_token_bytes(spec)
        self.added = {token["content"]: token["id"] for token in spec["added_tokens"]}
        self.control_ids = frozenset(token["id"] for token in spec["added_tokens"] if token["special"])
        pieces = [piece for token, piece in enumerate(self.token_bytes) if token not in self.control_ids]
        self._lone_bytes = {piece for piece in pieces if len(piece) == 1}
        self._alphabet = set(b"".join(pieces).decode(errors="ignore"))
        # SentencePiece puts a space before a text, and takes it off again when decoding.
        self.strips_first_space = bool(re.search(r'"Strip"|"(always|first)"', json.dumps(spec["decoder"])))

        # The encoders know a marker only by a secret alias, so no text can spell one.
        secret = secrets.token_hex(8)
        markers = {token["content"]: token["id"] for token in spec["added_tokens"] if is_marker(token, templates)}
        self._markers = re.compile(any_of(markers) or "(?!)")
        self._aliases = {text: f"<{secret}:{token}>" for text, token in markers.items()}
        self._aliased = re.compile(f"<{secret}:([0-9]+)>")
        self._quotes = {text: f"q{secret}x{token}x" for text, token in markers.items()}
        self._quoted = re.compile(f"q{secret}x([0-9]+)x")
        self._tiktoken = None
        if is_gpt2(spec):
            ranks = {piece: rank for rank, piece in enumerate(self.token_bytes[:-1])}
            specials = {self._aliases[GPT2_END]: len(ranks)}
            self._tiktoken = tiktoken.Encoding(
                "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=specials
            )
            self.named = {"bos_token": GPT2_END, "eos_token": GPT2_END} | self.named
        self._named_ids = {name: library.token_to_id(text) for name, text in self.named.items()}
        self._library = tokenizers.Tokenizer.from_str(json.dumps(renamed(spec, self._aliases)))

    def quote(self, text: str) -> str:
        """Mark a user's text so that it stays text, whatever is built around it before `encode`."""
        return self._markers.sub(lambda match: self._quotes[match[0]], text)

    def unquote(self, text: str) -> str:
        return self._quoted.sub(self._spell_marker, text)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        aliased = self._markers.sub(lambda match: self._aliases[match[0]], text)
        return self.encode_text(self.unquote(aliased), add_special_tokens)

    def encode_text(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """No marker is live in it."""
        if self._tiktoken:
            return self._tiktoken.encode(text, allowed_special="all")
        return self._library.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def detokenize(self, tokens: list[int]) -> str:
        """A whole text, as the tokenizer's own decoder joins it."""
        return self._aliased.sub(self._spell_marker, self._library.decode_batch([tokens], skip_special_tokens=False)[0])

    def lacks(self, character: str) -> bool:
        """Whether the model has no way to write it."""
        return (
            not all(bytes([byte]) in self._lone_bytes for byte in character.encode())
            and character not in self._alphabet
        )

    def is_control(self, text: str) -> bool:
        return self.added.get(text) in self.control_ids

    def decode(self, tokens: list[int]) -> str:
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    def bytes_of(self, token: int) -> bytes:
        """A model's vocabulary may be padded past its tokenizer's."""
        return self.token_bytes[token] if token < len(self.token_bytes) else b""

    def ids_of(self, name: str) -> list[int]:
        """Every id that the model's files give for bos_token, eos_token or the like."""
        given = [self._named_ids.get(name)]
        given += [config.get(f"{name}_id") for config in self._model_configs]
        flat = [token for each in given for token in (each if isinstance(each, list) else [each])]
        return list(dict.fromkeys(t for t in flat if isinstance(t, int) and 0 <= t < len(self.token_bytes)))

    def _spell_marker(self, match: re.Match[str]) -> str:
        return self.token_bytes[int(match[1])].decode()


def is_marker(token: dict[str, Any], templates: str) -> bool:
    """Other added tokens are ordinary text: words, or runs of whitespace."""
    text = token["content"]
    if len(text) < 2:  # there may be no other way to spell it
        return False
    is_bracketed = re.search(r"[<\[]", text) is not None
    return token["special"] or text.startswith(("<|", "<｜")) or (is_bracketed and text in templates)


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest that matches. It is a trie, because a vocabulary can have thousands of markers."""
    ordered = sorted(texts)
    branches = [
        re.escape(first) + any_of(text[1:] for text in group)
        for first, group in groupby(filter(None, ordered), lambda text: text[0])
    ]
    branches += [""] * ("" in ordered)
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)


def renamed(spec: dict[str, Any], aliases: dict[str, str]) -> dict[str, Any]:
    """Give tokens other names. A name is matched as it stands, wherever it is."""
    model = dict(spec["model"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {aliases.get(piece, piece): token for piece, token in model["vocab"].items()}
    else:
        model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if aliases.keys().isdisjoint([*pair, "".join(pair)])]
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    literal = {"normalized": False, "single_word": False}
    added = [
        token | literal | {"content": aliases[token["content"]]} if token["content"] in aliases else token
        for token in spec["added_tokens"]
    ]
    return spec | {"model": model, "added_tokens": added}


def is_gpt2(spec: dict[str, Any]) -> bool:
    """Whether this is GPT-2's tokenizer, with nothing added or changed."""
    splitter = spec["pre_tokenizer"] or {}
    return (
        [(token["content"], token["special"]) for token in spec["added_tokens"]] == [(GPT2_END, True)]
        and (splitter.get("add_prefix_space"), splitter.get("use_regex"), spec["normalizer"]) == (False, True, None)
        and not (spec["post_processor"] or {}).get("special_tokens")
        and hashlib.sha256(json.dumps([spec["model"]["vocab"], spec["model"].get("merges")]).encode()).hexdigest()
        == GPT2_DIGEST
    )


def read_token_bytes(spec: dict[str, Any]) -> list[bytes]:
    vocab, decoder = spec["model"]["vocab"], json.dumps(spec["decoder"])
    pieces = {rank: piece for piece, rank in vocab.items()} if isinstance(vocab, dict) else {}
    pieces = pieces or {rank: piece for rank, (piece, _) in enumerate(vocab)}
    if '"ByteLevel"' in decoder:
        # Bytes that would not print are written as the characters from U+0100 on.
        hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
        table = dict(enumerate(hidden, 256))
        spelled = {rank: piece.translate(table).encode("latin-1", "replace") for rank, piece in pieces.items()}
    else:
        single = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256) if '"ByteFallback"' in decoder}
        spelled = {rank: single.get(piece) or piece.replace("▁", " ").encode() for rank, piece in pieces.items()}
    spelled |= {token["id"]: token["content"].encode() for token in spec["added_tokens"]}
    return [spelled.get(rank, b"") for rank in range(max(spelled) + 1)]
