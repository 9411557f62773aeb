"""A GGUF file's tokens: their texts and kinds, and which have a role."""

import re
from enum import IntEnum

from ..checkpoint.gguf.metadata import Metadata


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


MAX_TOKEN_CHARACTERS = 2048  # finding a token's merges takes the square of its length
BRACKETED = re.compile(r"<.+>|\[.+\]")
NO_TOKEN = (-1, 2**32 - 1)
# From the names in transformers to those in a file, whose misspelling this is. Older files have cls_token_id.
ROLES = {
    "bos_token": ("bos", "cls"),
    "eos_token": ("eos",),
    "unk_token": ("unknown",),
    "sep_token": ("seperator",),
    "pad_token": ("padding",),
    "mask_token": ("mask",),
}
DEFAULT_ROLES = {
    "llama": {"unk_token": 0, "bos_token": 1, "eos_token": 2},
    "bert": {"pad_token": 0, "unk_token": 100, "bos_token": 101, "sep_token": 102, "mask_token": 103},
    "t5": {"pad_token": 0, "eos_token": 1, "unk_token": 2},
}
# The converter keeps only one of a model's end tokens, so llama.cpp knows the others by their text.
END_TEXTS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",  # Gemma 4 writes it to wait for a call's result
    "<EOT>",
    "▁<EOT>",
}
# With these two, <|end|> ends only one of the several messages in a reply of gpt-oss.
CHANNEL_END_TEXTS = {"<|return|>", "<|call|>"}


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self.keys = keys = metadata.under("tokenizer.ggml")
        self.model = keys.text("model")
        self.texts = keys.strings("tokens")
        self.num_listed = len(self.texts)
        if not self.texts or max(map(len, self.texts)) > MAX_TOKEN_CHARACTERS:
            raise keys.invalid("tokens", f"a list of texts of up to {MAX_TOKEN_CHARACTERS} characters")
        self.kinds: list[int] = [Kind.NORMAL] * self.num_listed
        if "token_type" in keys:
            self.kinds = keys.array("token_type", self.num_listed).tolist()
        self.roles = self._read_roles()
        self.end_tokens = self._read_end_tokens()

        # Some files have these as ordinary tokens, which a user's text could then spell.
        special = {*self.roles.values(), *self.end_tokens}
        for token in special:
            if BRACKETED.search(self.texts[token]):  # a config may give an id of no meaning, such as 0 for "!"
                self.kinds[token] = Kind.CONTROL
        while len(self.kinds) > max(special, default=0) + 1 and self.kinds[-1] == Kind.UNUSED:  # padding
            self.kinds.pop()
            self.texts.pop()

    def scores(self) -> list[float]:
        return self.keys.array("scores", self.num_listed)[: len(self.texts)].astype(float).tolist()

    def token_in(self, role: str) -> int:
        if role not in self.roles:
            raise self.keys.invalid(f"{ROLES[role][0]}_token_id", "the id of a token")
        return self.roles[role]

    def _read_roles(self) -> dict[str, int]:
        defaults = DEFAULT_ROLES.get(self.model, {})
        roles = {role: token for role, token in defaults.items() if token < self.num_listed}
        if "token_type" in self.keys:  # a default is only a guess
            roles = {role: token for role, token in roles.items() if self.kinds[token] != Kind.NORMAL}
        for role, names in ROLES.items():
            if given := self._ids(*names):
                roles[role] = given[0]
        return roles

    def _read_end_tokens(self) -> list[int]:
        tokens = self._ids("eot", "eom") + [token for token, text in enumerate(self.texts) if text in END_TEXTS]
        channel_ends = [token for token, text in enumerate(self.texts) if text in CHANNEL_END_TEXTS]
        if len(channel_ends) == len(CHANNEL_END_TEXTS):
            tokens = [token for token in tokens if self.texts[token] != "<|end|>"] + channel_ends
        if "eos_token" in self.roles:
            tokens.insert(0, self.roles["eos_token"])
        if "eos_token_ids" in self.keys:  # Ollama's
            listed = self.keys.array("eos_token_ids").tolist()
            tokens += [int(token) for token in listed if 0 <= token < self.num_listed]
        return tokens

    def _ids(self, *names: str) -> list[int]:
        keys = [f"{name}_token_id" for name in names]
        given = [key for key in keys if self.keys.integer(key, -1, least=-1, most=2**32) not in NO_TOKEN]
        return [self.keys.integer(key, most=self.num_listed - 1) for key in given]
