"""Build the tokenizers library's Tokenizer from a GGUF file's vocabulary, by writing its tokenizer.json."""

import base64
import json
import re
from typing import Any

import numpy as np
import tokenizers

from ..checkpoint.gguf.metadata import Metadata, shown
from ..errors import StartupError
from .files import TokenizerFiles
from .gguf_splitting import IMPLIED_BY_ARCHITECTURE, SPLITTINGS
from .gguf_vocabulary import Kind, Vocabulary
from .spec import SENTENCEPIECE_SPACE as SPACE
from .spec import Spec

ADDED_KINDS = {Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED, Kind.UNUSED}
PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")  # its other added tokens swallow any
# The keys under tokenizer.ggml that are read, or that only name tokens for other uses, such as filling in.
KNOWN_KEYS = re.compile(
    r"model|pre|tokens|token_type|token_type_count|scores|merges|suppress_tokens|\w+_token_ids?|add_\w+_token"
    r"|add_space_prefix|remove_extra_whitespaces|precompiled_charsmap|normalizer\.(lowercase|strip_accents|nfc)"
    r"|metaspace\.prepend_scheme|clean_spaces"  # a reply's spaces are never cleaned up, whatever the model's files say
)


def load_gguf_tokenizer(metadata: Metadata) -> TokenizerFiles:
    vocabulary = Vocabulary(metadata)
    keys = vocabulary.keys
    if vocabulary.model not in WRITERS:
        raise keys.unsupported("model", f"; these are: {', '.join(WRITERS)}")
    refuse_unknown_settings(vocabulary)
    spec = WRITERS[vocabulary.model](vocabulary, metadata.text("general.architecture"))
    try:
        library = tokenizers.Tokenizer.from_str(json.dumps(spec))
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"cannot read the tokenizer in {metadata.path}: {shown(str(error))}") from None
    config = {role: vocabulary.texts[token] for role, token in vocabulary.roles.items()}
    return TokenizerFiles(library, config, model_configs=[{"eos_token_id": vocabulary.end_tokens}])


def refuse_unknown_settings(vocabulary: Vocabulary) -> None:
    keys = vocabulary.keys
    for key in keys.names():
        if not KNOWN_KEYS.fullmatch(key):
            raise keys.unsupported(key)
    if keys.flag("normalizer.nfc", False) and vocabulary.model != "gpt2":
        raise keys.unsupported("normalizer.nfc")
    # In the other models llama.cpp goes by add_space_prefix alone.
    if keys.text("metaspace.prepend_scheme", "never") != "never" and vocabulary.model in ("gpt2", "gemma4"):
        raise keys.unsupported("metaspace.prepend_scheme")


def byte_level(vocabulary: Vocabulary, architecture: str) -> Spec:
    keys = vocabulary.keys
    ids = ids_by_text(vocabulary)
    name = keys.text("pre", "default")
    if name == "default":
        name = "llama-bpe" if "<|start_header_id|>" in ids else IMPLIED_BY_ARCHITECTURE.get(architecture, name)
    splitting = SPLITTINGS.get(name)
    if splitting is None:
        raise keys.unsupported("pre", f"; it must be one of {', '.join(SPLITTINGS)}")
    if keys.flag("add_space_prefix", False) and architecture != "llama":  # Llama's converter writes it for any kind
        raise keys.unsupported("add_space_prefix")
    merges = listed_merges(vocabulary, ids)
    return {
        "added_tokens": added_tokens(vocabulary),
        "normalizer": {"type": "NFC"} if keys.flag("normalizer.nfc", splitting.composes) else None,
        "pre_tokenizer": splitting.pre_tokenizer(),
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": splitting.ignores_merges},
        "post_processor": ends(vocabulary, adds_start=splitting.adds_start, adds_end=False),
        "decoder": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True},
    }


def listed_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[str]:
    merges = vocabulary.keys.strings("merges")
    if not all(merge.replace(" ", "") in ids for merge in merges):  # the library can panic on such a one
        raise vocabulary.keys.invalid("merges", "a list of pairs that make tokens")
    return merges


def sentencepiece(vocabulary: Vocabulary, architecture: str) -> Spec:
    spec = with_byte_fallback(vocabulary, merges_by_score(vocabulary), adds_space=True)
    if architecture == "phi3":
        for token in spec["added_tokens"]:
            token["rstrip"] = token["content"] not in PHI3_KEEPS_SPACE_AFTER
    return spec | {"post_processor": ends(vocabulary, adds_start=True, adds_end=False)}


def gemma4(vocabulary: Vocabulary, architecture: str) -> Spec:
    """SentencePiece's pieces with a list of merges, as the scores are all the same."""
    spec = with_byte_fallback(vocabulary, listed_merges(vocabulary, ids_by_text(vocabulary)), adds_space=False)
    # The model needs its start token, so llama.cpp adds that even where a file says not to.
    after = ["eos_token"] if vocabulary.keys.flag("add_eos_token", False) else []
    return spec | {"post_processor": surrounding(vocabulary, ["bos_token"], after)}


def with_byte_fallback(vocabulary: Vocabulary, merges: list[str] | list[tuple[str, str]], adds_space: bool) -> Spec:
    """`adds_space` is for a file that does not say. As in llama.cpp, that space follows each special token too."""
    keys = vocabulary.keys
    if keys.flag("remove_extra_whitespaces", False):
        raise keys.unsupported("remove_extra_whitespaces")
    normalizers: list[Spec] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    decoders: list[Spec] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if keys.flag("add_space_prefix", adds_space):
        normalizers.append({"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = vocabulary.roles.get("unk_token")
    return {
        "added_tokens": added_tokens(vocabulary),
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {
            "type": "BPE",
            "vocab": ids_by_text(vocabulary),
            "merges": merges,
            "unk_token": None if unknown is None else vocabulary.texts[unknown],
            "fuse_unk": True,
            "byte_fallback": True,
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the piece with the best score. Ties go to the lower id."""
    texts = vocabulary.texts
    scores = vocabulary.scores()
    joinable = {Kind.NORMAL, Kind.USER_DEFINED}
    tokens = [token for token, kind in enumerate(vocabulary.kinds) if kind in joinable]
    pieces = {texts[token] for token in tokens}
    merges = []
    for token in sorted(tokens, key=scores.__getitem__, reverse=True):
        text = texts[token]
        for cut in range(len(text) - 1, 0, -1):
            if text[:cut] in pieces and text[cut:] in pieces:
                merges.append((text[:cut], text[cut:]))
    return merges


def wordpiece(vocabulary: Vocabulary, architecture: str) -> Spec:
    """A file marks the pieces that start a word, where BERT marks the others."""
    keys = vocabulary.keys

    def as_in_bert(text: str, kind: int) -> str:
        if text.startswith(SPACE) and len(text) > 1:
            return text[1:]
        is_bracketed = text.startswith("[") and text.endswith("]")  # older files leave all such unmarked
        return text if kind in ADDED_KINDS or is_bracketed else f"##{text}"

    texts = vocabulary.texts = list(map(as_in_bert, vocabulary.texts, vocabulary.kinds))
    # Older files do not say whether they are cased, but only a cased vocabulary has a word with a capital.
    lowers_case = keys.flag("normalizer.lowercase", "A" not in texts)
    return {
        "added_tokens": added_tokens(vocabulary),
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": keys.flag("normalizer.strip_accents", lowers_case),
            "lowercase": lowers_case,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": ids_by_text(vocabulary),
            "unk_token": texts[vocabulary.token_in("unk_token")],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "post_processor": surrounding(vocabulary, before=["bos_token"], after=["sep_token"]),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def unigram(vocabulary: Vocabulary, architecture: str) -> Spec:
    keys = vocabulary.keys
    ids_by_text(vocabulary)  # it refuses repeats
    scheme = "always" if keys.flag("add_space_prefix", True) else "never"
    metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": True}
    steps = [{"type": "WhitespaceSplit"}, metaspace] if keys.flag("remove_extra_whitespaces", False) else [metaspace]
    if scheme == "never" and len(steps) > 1:  # the split would lose every space
        raise keys.unsupported("remove_extra_whitespaces", " without add_space_prefix")
    pieces = list(zip(vocabulary.texts, vocabulary.scores(), strict=True))
    return {
        "added_tokens": added_tokens(vocabulary),
        "normalizer": character_map(keys) if "precompiled_charsmap" in keys else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "Unigram", "vocab": pieces, "unk_id": vocabulary.token_in("unk_token")},
        "post_processor": ends(vocabulary, adds_start=False, adds_end=True),
        "decoder": metaspace,
    }


def character_map(keys: Metadata) -> Spec:
    packed = keys.array("precompiled_charsmap").tobytes()
    if not is_sound_character_map(packed):
        raise keys.invalid("precompiled_charsmap", "a map of characters")
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(packed).decode()}


def is_sound_character_map(packed: bytes) -> bool:
    """It is a size, a double-array trie and then the replacements. The library panics on an index outside them."""
    trie_bytes = int.from_bytes(packed[:4], "little")
    replacements = packed[4 + trie_bytes :]
    if not trie_bytes or trie_bytes % 1024 or not replacements:
        return False
    if replacements.decode(errors="ignore").encode() != replacements:
        return False
    units = np.frombuffer(packed, "<u4", count=trie_bytes // 4, offset=4).astype(np.int64)
    is_leaf = units >> 31 == 1
    children = np.arange(len(units)) ^ (units >> 10 << ((units & 512) >> 6))
    if is_leaf[0] or children[~is_leaf].max() >= len(units):
        return False
    starts = units[children[~is_leaf & (units & 256 != 0)]] & 0x7FFFFFFF
    if (starts >= len(replacements)).any():
        return False
    return not (np.frombuffer(replacements, np.uint8)[starts] >> 6 == 2).any()  # within a character


def ids_by_text(vocabulary: Vocabulary) -> dict[str, int]:
    texts = vocabulary.texts
    ids = dict(zip(texts, range(len(texts)), strict=True))
    if len(ids) < len(texts):
        raise vocabulary.keys.invalid("tokens", "free of repeats")
    return ids


def added_tokens(vocabulary: Vocabulary) -> list[dict[str, Any]]:
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return [
        {"id": token, "content": vocabulary.texts[token], "special": kind != Kind.USER_DEFINED} | flags
        for token, kind in enumerate(vocabulary.kinds)
        if kind in ADDED_KINDS
    ]


def ends(vocabulary: Vocabulary, adds_start: bool, adds_end: bool) -> Spec | None:
    """The arguments are the defaults, for a file that does not say."""
    before = (
        ["bos_token"] if vocabulary.keys.flag("add_bos_token", adds_start and "bos_token" in vocabulary.roles) else []
    )
    after = ["eos_token"] if vocabulary.keys.flag("add_eos_token", adds_end) else []
    return surrounding(vocabulary, before, after) if before or after else None


def surrounding(vocabulary: Vocabulary, before: list[str], after: list[str]) -> Spec:
    """The step that puts the tokens with these roles around a text."""

    def special(roles: list[str]) -> list[Spec]:
        return [{"SpecialToken": {"id": role, "type_id": 0}} for role in roles]

    def entry(role: str) -> Spec:
        token = vocabulary.token_in(role)
        return {"id": role, "ids": [token], "tokens": [vocabulary.texts[token]]}

    template = [*special(before), {"Sequence": {"id": "A", "type_id": 0}}, *special(after)]
    entries = {role: entry(role) for role in before + after}
    return {"type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": entries}


# By `tokenizer.ggml.model`.
WRITERS = {"gpt2": byte_level, "llama": sentencepiece, "gemma4": gemma4, "bert": wordpiece, "t5": unigram}
