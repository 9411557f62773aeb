"""How each byte-level vocabulary splits a text into words. A GGUF file records only a name for that."""

from typing import Any, NamedTuple

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
WORD_START = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"
THREE_DIGITS = r"\p{N}{1,3}"


def words(number: str, letters: str = r"\p{L}") -> str:
    """GPT-4's pattern."""
    return rf"{CONTRACTION}|{WORD_START}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"


def cased_words(number: str, ending: str = "") -> str:
    """GPT-4o's pattern, in which a capital starts a new word."""
    word = f"{WORD_START}{UPPER}*{LOWER}+{ending}|{WORD_START}{UPPER}+{LOWER}*{ending}"
    return rf"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


class Splitting(NamedTuple):
    patterns: tuple[str, ...] = ()  # each splits the pieces that the one before it left
    ends_with_gpt2: bool = False  # GPT-2's pattern, which the library has built in
    composes: bool = False  # to Unicode's NFC first
    ignores_merges: bool = False  # for a word that is a token
    adds_start: bool = False  # unless the file says

    def pre_tokenizer(self) -> dict[str, Any]:
        to_bytes = {
            "type": "ByteLevel",
            "add_prefix_space": False,
            "trim_offsets": True,
            "use_regex": self.ends_with_gpt2,
        }
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self.patterns
        ]
        return {"type": "Sequence", "pretokenizers": [*splits, to_bytes]} if splits else to_bytes


GPT2 = Splitting(ends_with_gpt2=True)
NEOX = GPT2._replace(composes=True)
STARCODER = Splitting((DIGIT,), ends_with_gpt2=True)
GPT4 = Splitting((words(THREE_DIGITS),))
LLAMA3 = GPT4._replace(ignores_merges=True, adds_start=True)
QWEN2 = Splitting((words(DIGIT),), composes=True)

# By `tokenizer.ggml.pre`.
SPLITTINGS = {
    "command-r": STARCODER._replace(composes=True),
    "dbrx": GPT4,  # Phi-4, OLMo 2 and 3, and Granite 4
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", DIGIT)),
    "deepseek-r1-qwen": QWEN2,
    "falcon3": LLAMA3,
    "gpt-2": GPT2,
    "gpt-4o": Splitting((cased_words(THREE_DIGITS, ending=f"{CONTRACTION}?"),)),  # Phi-4-mini
    "lfm2": LLAMA3,
    "llama-bpe": LLAMA3,
    "llama-v3": LLAMA3,
    "llama3": LLAMA3,
    "mpt": NEOX,
    "olmo": NEOX,
    "phi-2": GPT2,
    "pixtral": LLAMA3,
    "qwen2": QWEN2,
    "qwen35": Splitting((words(DIGIT, letters=r"\p{L}\p{M}"),), composes=True),  # a mark stays in its word
    "refact": STARCODER,  # Granite 3
    "roberta-bpe": GPT2,
    "smaug-bpe": GPT4,  # SmolLM3
    "smollm": STARCODER,
    "starcoder": STARCODER,
    "tekken": Splitting((cased_words(DIGIT),), ignores_merges=True, adds_start=True),
}
# The oldest files name none. These architectures had only one at the time.
IMPLIED_BY_ARCHITECTURE = {
    "command-r": "command-r",
    "gpt2": "gpt-2",
    "gptneox": "olmo",
    "qwen2": "qwen2",
    "qwen2moe": "qwen2",
    "starcoder": "starcoder",
}
