"""Text to token ids, and each id's bytes. tiktoken encodes GPT-2's vocabulary; tokenizers encodes the rest."""

import hashlib
import json
import os
import re
import secrets
from pathlib import Path
from typing import Any

import tiktoken
import tokenizers
from tiktoken_ext.openai_public import r50k_pat_str

from redpoll.model.errors import StartupError
from redpoll.model.files import read_json

GPT2_DIGEST = "466832fd55dd9c3f008645f08ab0a00b3ff4a0e034a7edb40839627eb84482ea"  # of its vocabulary and merges
GPT2_END = "<|endoftext|>"
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would spin on the engine's cores


class Tokenizer:
    """Control tokens, such as <|im_end|>, are live in the text given to `encode` unless it was `quote`d."""

    def __init__(self, folder: Path) -> None:
        self.config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        self._model_configs = [read_json(folder / name) for name in ("generation_config.json", "config.json")]
        self._library = library = load_library_tokenizer(folder)
        self.named = {  # bos_token, eos_token and so on
            key: value["content"] if isinstance(value, dict) else value
            for key, value in self.config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        spec = json.loads(library.to_str())
        self.token_bytes = read_token_bytes(spec)
        self.added = {token["content"]: token["id"] for token in spec["added_tokens"]}
        controls = {token["content"]: token for token in spec["added_tokens"] if token["special"]}
        self.control_ids = frozenset(token["id"] for token in controls.values())
        # SentencePiece puts a space before a text, and takes it off again when decoding.
        self.strips_first_space = bool(re.search(r'"Strip"|"(always|first)"', json.dumps(spec["decoder"])))

        # The encoders treat control text as text. A live control token is swapped for a secret alias that they know.
        secret = secrets.token_hex(8)
        self._controls = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        self._aliases = {text: f"<{secret}:{token['id']}>" for text, token in controls.items()}
        self._quotes = {text: f"q{secret}x{token['id']}x" for text, token in controls.items()}
        self._quoted = re.compile(f"q{secret}x([0-9]+)x")
        self._unknown = spec["model"].get("unk_id")
        self._tiktoken = None
        if is_gpt2(spec):
            ranks = {piece: rank for rank, piece in enumerate(self.token_bytes[:-1])}
            specials = {self._aliases[GPT2_END]: len(ranks)}
            self._tiktoken = tiktoken.Encoding(
                "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=specials
            )
            self.named = {"bos_token": GPT2_END, "eos_token": GPT2_END} | self.named
        library.encode_special_tokens = True
        flags = "single_word", "lstrip", "rstrip", "normalized"
        library.add_tokens(
            [
                tokenizers.AddedToken(self._aliases[text], **{flag: token[flag] for flag in flags})
                for text, token in controls.items()
            ]
        )
        self._alias_ids = {library.token_to_id(alias): self.added[text] for text, alias in self._aliases.items()}

    def quote(self, text: str) -> str:
        """Mark a user's text so that it stays text, whatever is built around it before `encode`."""
        return self._controls.sub(lambda match: self._quotes[match[0]], text)

    def unquote(self, text: str) -> str:
        return self._quoted.sub(lambda match: self.token_bytes[int(match[1])].decode(), text)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        text = self.unquote(self._controls.sub(lambda match: self._aliases[match[0]], text))
        if self._tiktoken:
            return self._tiktoken.encode(text, allowed_special="all")
        [encoding] = self._library.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids = encoding.ids
        if self._unknown is not None:  # a Unigram model finds control tokens in plain text by itself
            pairs = zip(ids, encoding.special_tokens_mask, strict=True)
            ids = [self._unknown if token in self.control_ids and not added else token for token, added in pairs]
        return [self._alias_ids.get(token, token) for token in ids]

    def decode(self, tokens: list[int]) -> str:
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    def bytes_of(self, token: int) -> bytes:
        """A model's vocabulary may be padded past its tokenizer's."""
        return self.token_bytes[token] if token < len(self.token_bytes) else b""

    def ids_of(self, name: str) -> list[int]:
        """Every id that the model's files give for bos_token, eos_token or the like."""
        given = [self._library.token_to_id(self.named[name]) if name in self.named else None]
        given += [config.get(f"{name}_id") for config in self._model_configs]
        flat = [token for each in given for token in (each if isinstance(each, list) else [each])]
        return list(dict.fromkeys(t for t in flat if isinstance(t, int) and 0 <= t < len(self.token_bytes)))


def load_library_tokenizer(folder: Path) -> Any:
    if not (folder / "tokenizer.json").exists() and not (folder / "merges.txt").exists():
        raise StartupError(f"{folder} has neither tokenizer.json nor vocab.json with merges.txt")
    try:
        if (folder / "tokenizer.json").exists():
            library = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
        else:
            files = tokenizers.ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"))
            library = tokenizers.Tokenizer.from_str(files.to_str())
            library.add_special_tokens([GPT2_END] if library.token_to_id(GPT2_END) is not None else [])
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"cannot read the tokenizer in {folder}: {error}") from None
    library.no_truncation()
    library.no_padding()
    return library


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
