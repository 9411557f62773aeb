"""Read and rewrite a tokenizer's spec: the parsed JSON of a tokenizer.json."""

import hashlib
import json
import re
from typing import Any

from .files import GPT2_END

Spec = dict[str, Any]

GPT2_DIGEST = "466832fd55dd9c3f008645f08ab0a00b3ff4a0e034a7edb40839627eb84482ea"  # of its vocabulary and merges
# A byte-level vocabulary writes a byte as its Latin-1 character, or as one from U+0100 on if that would not print.
UNPRINTABLE_BYTES = [*range(0x00, 0x21), *range(0x7F, 0xA1), 0xAD]
BYTE_OF_STAND_IN = dict(enumerate(UNPRINTABLE_BYTES, start=0x100))
SENTENCEPIECE_SPACE = "▁"
# In a decoder's JSON: a Strip step, or a Metaspace step whose prepend_scheme is not "never".
STRIPPING_STEP = re.compile(r'"Strip"|"always"|"first"')


def read_token_bytes(spec: Spec) -> list[bytes]:
    """The bytes that each token stands for, by id. An id that no token has gets none."""
    pieces = pieces_by_id(spec["model"]["vocab"])
    decoder = json.dumps(spec["decoder"])  # searched as text, because its steps may nest
    literal = spec["added_tokens"]
    if '"ByteLevel"' in decoder:
        spelled = byte_level_bytes(pieces)
    else:
        # The decoder turns the mark into a space in added tokens too. Gemma's runs of spaces are such tokens.
        pieces |= {token["id"]: token["content"] for token in literal if not token["special"]}
        literal = [token for token in literal if token["special"]]
        spelled = sentencepiece_bytes(pieces, has_byte_fallback='"ByteFallback"' in decoder)
    spelled |= {token["id"]: token["content"].encode() for token in literal}
    return [spelled.get(token, b"") for token in range(max(spelled) + 1)]


def pieces_by_id(vocab: dict[str, int] | list[list[Any]]) -> dict[int, str]:
    """A Unigram model lists its pieces in order, with scores. The other models map each piece to its id."""
    if isinstance(vocab, dict):
        return {token: piece for piece, token in vocab.items()}
    return {token: piece for token, (piece, _score) in enumerate(vocab)}


def byte_level_bytes(pieces: dict[int, str]) -> dict[int, bytes]:
    return {token: piece.translate(BYTE_OF_STAND_IN).encode("latin-1", "replace") for token, piece in pieces.items()}


def sentencepiece_bytes(pieces: dict[int, str], has_byte_fallback: bool) -> dict[int, bytes]:
    """With byte fallback, a piece such as <0x0A> is that one byte."""
    lone_bytes = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)} if has_byte_fallback else {}
    return {
        token: lone_bytes.get(piece) or piece.replace(SENTENCEPIECE_SPACE, " ").encode()
        for token, piece in pieces.items()
    }


def strips_first_space(spec: Spec) -> bool:
    """SentencePiece puts a space before a text, and takes it off again when decoding."""
    return STRIPPING_STEP.search(json.dumps(spec["decoder"])) is not None


def is_gpt2(spec: Spec) -> bool:
    """Whether this is GPT-2's tokenizer, with nothing added or changed."""
    added = [(token["content"], token["special"]) for token in spec["added_tokens"]]
    if added != [(GPT2_END, True)] or spec["normalizer"] is not None:
        return False
    pre_tokenizer = spec["pre_tokenizer"] or {}
    if pre_tokenizer.get("add_prefix_space") is not False or not pre_tokenizer.get("use_regex"):
        return False
    post_processor = spec["post_processor"] or {}
    if post_processor.get("special_tokens"):
        return False
    vocab_and_merges = json.dumps([spec["model"]["vocab"], spec["model"].get("merges")])
    return hashlib.sha256(vocab_and_merges.encode()).hexdigest() == GPT2_DIGEST


def renamed(spec: Spec, aliases: dict[str, str]) -> Spec:
    """A copy in which some tokens have other names, and no text can become one by its old name."""
    added_tokens = []
    for token in spec["added_tokens"]:
        if token["content"] in aliases:
            # The alias must match as it stands, wherever it is.
            token = token | {"content": aliases[token["content"]], "normalized": False, "single_word": False}
        added_tokens.append(token)
    return spec | {"model": renamed_model(spec["model"], aliases), "added_tokens": added_tokens}


def renamed_model(model: dict[str, Any], aliases: dict[str, str]) -> dict[str, Any]:
    model = dict(model)
    if isinstance(model["vocab"], dict):
        model["vocab"] = {aliases.get(piece, piece): token for piece, token in model["vocab"].items()}
    else:
        model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
    if "merges" in model:  # a merge must not use or make a piece that is no longer in the vocabulary
        old_names = aliases.keys()
        model["merges"] = [pair for pair in model["merges"] if old_names.isdisjoint([*pair, "".join(pair)])]
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    return model
