"""Build the tokenizers library's Tokenizer from a model's files, with the settings that transformers adds to it."""

from typing import Any

import tokenizers

from ..checkpoint.folder import Folder, has_tokenizer, read_json
from ..errors import StartupError

GPT2_END = "<|endoftext|>"
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def read_tokenizer_config(folder: Folder) -> dict[str, Any]:
    config, names = read_json(folder / "tokenizer_config.json"), read_json(folder / "special_tokens_map.json")
    return names | config if "added_tokens_decoder" in config else config | names


def named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """bos_token, eos_token and so on."""
    extra = config.get("extra_special_tokens")
    given = (config | extra if isinstance(extra, dict) else config).items()
    return {key: content_of(value) for key, value in given if key.endswith("_token") and isinstance(value, str | dict)}


def content_of(token: str | dict[str, Any]) -> str:
    return token["content"] if isinstance(token, dict) else token


def load_library_tokenizer(folder: Folder, config: dict[str, Any]) -> Any:
    kind = str(config.get("tokenizer_class") or "").removesuffix("Fast")
    is_whole = (folder / "tokenizer.json").exists()
    # vocab.json and merges.txt do not say how to split a text first, so they are enough only for GPT-2's way.
    if not is_whole and not (has_tokenizer(folder) and kind in ("", "GPT2Tokenizer")):
        raise StartupError(
            f"{folder} has no tokenizer.json, and tokenizer.model or vocab.txt cannot stand in for it: load the"
            " tokenizer with transformers' AutoTokenizer, and save_pretrained it into a copy of the model's folder"
        )
    try:
        library = read_whole(folder) if is_whole else read_parts(folder, config)
        add_listed_tokens(library, folder, config)
        apply_settings(library, kind, config, read_json(folder / "config.json").get("model_type"))
    except StartupError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"cannot read the tokenizer in {folder}: {error}") from None
    library.no_truncation()
    library.no_padding()
    return library


def read_whole(folder: Folder) -> Any:
    return tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))


def read_parts(folder: Folder, config: dict[str, Any]) -> Any:
    parts = tokenizers.ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"))
    library = tokenizers.Tokenizer.from_str(parts.to_str())
    library.add_special_tokens([GPT2_END] if library.token_to_id(GPT2_END) is not None else [])
    named = {"bos_token": GPT2_END, "eos_token": GPT2_END} | named_tokens(config)
    before, after = ([named[name]] if config.get(f"add_{name}") else [] for name in ("bos_token", "eos_token"))
    if before or after:
        ids = [(token, library.token_to_id(token)) for token in before + after]
        library.post_processor = tokenizers.processors.TemplateProcessing([*before, "$A", *after], special_tokens=ids)
    return library


def add_listed_tokens(library: Any, folder: Folder, config: dict[str, Any]) -> None:
    """The other files may list added tokens that tokenizer.json lacks."""
    special = list(named_tokens(config).values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        special += map(content_of, config[key]) if isinstance(config.get(key), list) else []
    listed = {int(token): entry for token, entry in config.get("added_tokens_decoder", {}).items()}
    if "added_tokens_decoder" not in config:
        known = library.get_added_tokens_decoder()
        ids = read_json(folder / "added_tokens.json").items()
        listed = {token: {"content": text, "special": text in special} for text, token in ids if token not in known}
    entries = [listed[token] for token in sorted(listed)]
    library.add_tokens([tokenizers.AddedToken(e["content"], **{f: e[f] for f in FLAGS if f in e}) for e in entries])
    added = {token.content for token in library.get_added_tokens_decoder().values()}
    library.add_special_tokens(
        [text for text in special if text not in added and library.token_to_id(text) is not None]
    )


def apply_settings(library: Any, kind: str, config: dict[str, Any], model_type: str | None) -> None:
    """For these classes, transformers builds the first steps from tokenizer_config.json."""
    adds_space = config.get("add_prefix_space")
    if kind == "BertTokenizer" and isinstance(library.normalizer, tokenizers.normalizers.BertNormalizer):
        for key, attribute in BERT_SETTINGS.items():
            if key in config:
                setattr(library.normalizer, attribute, config[key])
    elif kind == "GPT2Tokenizer" and isinstance(library.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
        library.pre_tokenizer.add_prefix_space = bool(adds_space)
    elif kind == "LlamaTokenizer" and model_type not in ("mistral", "mixtral") and is_sentencepiece(library):
        scheme = "never" if adds_space is False else "always" if config.get("legacy") else "first"
        library.normalizer = None
        library.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def is_sentencepiece(library: Any) -> bool:
    """Some byte-level vocabularies, such as DeepSeek's, name Llama's class too."""
    return bool(getattr(library.model, "byte_fallback", False))
