"""Build the tokenizers library's Tokenizer from a model's files, with the settings that transformers adds to it."""

from typing import Any, NamedTuple

import tokenizers

from ..checkpoint.folder import Folder, has_tokenizer, read_json
from ..errors import StartupError

Config = dict[str, Any]  # tokenizer_config.json

GPT2_END = "<|endoftext|>"
GPT2_NAMED_TOKENS = {"bos_token": GPT2_END, "eos_token": GPT2_END}
ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# The attribute of BertNormalizer that each key of the config sets.
BYTE_LEVEL_CLASSES = ("GPT2Tokenizer", "GPTNeoXTokenizer")
# For these types of model, transformers follows tokenizer.json even if the config names Llama's class.
TAKEN_AS_WRITTEN = ("mistral", "ministral", "mixtral", "phi3")
BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


class TokenizerFiles(NamedTuple):
    library: Any  # its Tokenizer
    config: Config
    model_configs: list[dict[str, Any]]  # they may give more ids for eos_token and the like


def load_tokenizer_files(folder: Folder) -> TokenizerFiles:
    config = read_tokenizer_config(folder)
    model_configs = [read_json(folder / name) for name in ("generation_config.json", "config.json")]
    return TokenizerFiles(load_library_tokenizer(folder, config), config, model_configs)


def read_tokenizer_config(folder: Folder) -> Config:
    """With special_tokens_map.json merged in. That file wins, unless the config is of the newer kind."""
    config = read_json(folder / "tokenizer_config.json")
    special_tokens = read_json(folder / "special_tokens_map.json")
    if "added_tokens_decoder" in config:
        return special_tokens | config
    return config | special_tokens


def named_tokens(config: Config) -> dict[str, str]:
    """The text of bos_token, eos_token and so on."""
    extra = config.get("extra_special_tokens")
    if isinstance(extra, dict):
        config = config | extra
    return {
        key: content_of(value)
        for key, value in config.items()
        if key.endswith("_token") and isinstance(value, str | dict)  # add_bos_token, say, is a flag
    }


def content_of(token: str | dict[str, Any]) -> str:
    return token["content"] if isinstance(token, dict) else token


def load_library_tokenizer(folder: Folder, config: Config) -> Any:
    class_name = str(config.get("tokenizer_class") or "").removesuffix("Fast")
    has_tokenizer_json = (folder / "tokenizer.json").exists()
    # vocab.json and merges.txt do not say how to split a text first, so they are enough only for GPT-2's way.
    has_gpt2_files = has_tokenizer(folder) and class_name in ("", "GPT2Tokenizer")
    if not has_tokenizer_json and not has_gpt2_files:
        raise StartupError(
            f"{folder} has no tokenizer.json, and tokenizer.model or vocab.txt cannot stand in for it: load the"
            " tokenizer with transformers' AutoTokenizer, and save_pretrained it into a copy of the model's folder"
        )
    try:
        library = read_tokenizer_json(folder) if has_tokenizer_json else read_vocab_and_merges(folder, config)
        add_listed_tokens(library, folder, config)
        model_type = read_json(folder / "config.json").get("model_type")
        apply_settings(library, class_name, config, model_type)
    except StartupError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"cannot read the tokenizer in {folder}: {error}") from None
    library.no_truncation()
    library.no_padding()
    return library


def read_tokenizer_json(folder: Folder) -> Any:
    return tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))


def read_vocab_and_merges(folder: Folder, config: Config) -> Any:
    wrapper = tokenizers.ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"))
    library = tokenizers.Tokenizer.from_str(wrapper.to_str())
    if library.token_to_id(GPT2_END) is not None:
        library.add_special_tokens([GPT2_END])
    named = GPT2_NAMED_TOKENS | named_tokens(config)
    before = [named["bos_token"]] if config.get("add_bos_token") else []
    after = [named["eos_token"]] if config.get("add_eos_token") else []
    if before or after:
        template = [*before, "$A", *after]  # $A stands for the text
        ids = [(text, library.token_to_id(text)) for text in before + after]
        library.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=ids)
    return library


def add_listed_tokens(library: Any, folder: Folder, config: Config) -> None:
    """The other files may list added tokens that tokenizer.json lacks."""
    special_texts = special_token_texts(config)
    if "added_tokens_decoder" in config:
        entries = {int(token): entry for token, entry in config["added_tokens_decoder"].items()}
    else:
        known = library.get_added_tokens_decoder()
        entries = {
            token: {"content": text, "special": text in special_texts}
            for text, token in read_json(folder / "added_tokens.json").items()
            if token not in known
        }
    # In the order of their ids, because the library gives each new token the next one.
    library.add_tokens([as_added_token(entries[token]) for token in sorted(entries)])

    # An ordinary token of the vocabulary becomes special if the config names it.
    added = {token.content for token in library.get_added_tokens_decoder().values()}
    ordinary = [text for text in special_texts if text not in added and library.token_to_id(text) is not None]
    library.add_special_tokens(ordinary)


def special_token_texts(config: Config) -> list[str]:
    texts = list(named_tokens(config).values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(config.get(key), list):
            texts += map(content_of, config[key])
    return texts


def as_added_token(entry: dict[str, Any]) -> Any:
    flags = {flag: entry[flag] for flag in ADDED_TOKEN_FLAGS if flag in entry}
    return tokenizers.AddedToken(entry["content"], **flags)


def apply_settings(library: Any, class_name: str, config: Config, model_type: str | None) -> None:
    """For these classes, transformers builds the first steps from tokenizer_config.json."""
    if class_name == "BertTokenizer" and isinstance(library.normalizer, tokenizers.normalizers.BertNormalizer):
        for key, attribute in BERT_SETTINGS.items():
            if key in config:
                setattr(library.normalizer, attribute, config[key])
    elif class_name in BYTE_LEVEL_CLASSES and isinstance(library.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
        library.pre_tokenizer.add_prefix_space = bool(config.get("add_prefix_space"))
    elif class_name == "LlamaTokenizer" and model_type not in TAKEN_AS_WRITTEN and is_sentencepiece(library):
        library.normalizer = None
        library.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme(config), split=False)


def prepend_scheme(config: Config) -> str:
    """Where Llama's tokenizer puts a space: nowhere, at the text's start, or also after each special token."""
    if config.get("add_prefix_space") is False:
        return "never"
    return "always" if config.get("legacy") else "first"


def is_sentencepiece(library: Any) -> bool:
    """Some byte-level vocabularies, such as DeepSeek's, name Llama's class too."""
    return bool(getattr(library.model, "byte_fallback", False))
