"""How each module's weight is quantized, in the same terms whichever method wrote the file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from ..names import RENAMED_PREFIXES

# Patterns of modules' names. A config picks modules by class too, and a checkpoint does not record classes.
EMBEDDINGS = r"(.*\.)?(embed_tokens|embed_in|wte|wpe|shared|\w+_embeddings|relative_attention_bias)$"
LINEARS = rf"(?!{EMBEDDINGS})"


@dataclass(frozen=True)
class Scheme:
    method: Literal["awq", "gptq", "gptq_v2", "compressed-tensors", "fp8", "mxfp4"]
    bits: int
    group: int | None  # how many inputs share a scale; None for all
    block_rows: int | None = 1  # how many outputs do; None for all
    is_float: bool = False
    is_symmetric: bool = True
    is_reordered: bool = False  # a group's inputs need not be neighbours


class Rule(NamedTuple):
    pattern: re.Pattern[str]  # it matches from the start of a module's name
    scheme: Scheme | None  # None leaves the module unquantized


def rule(pattern: str, scheme: Scheme | None) -> Rule:
    return Rule(re.compile(pattern), scheme)


@dataclass(frozen=True)
class Quantization:
    rules: list[Rule]  # the first that matches wins

    def expected_scheme(self, module: str) -> Scheme | None:
        """Going by the config alone."""
        return next(self._matches(module), None)

    def stored_scheme(self, module: str) -> Scheme | None:
        """For a module whose tensors show that it is quantized, whatever the config leaves out."""
        return self._only_scheme or next(filter(None, self._matches(module)), None)

    @cached_property
    def _only_scheme(self) -> Scheme | None:
        schemes = {each.scheme for each in self.rules if each.scheme}
        return schemes.pop() if len(schemes) == 1 else None

    def _matches(self, module: str) -> Iterator[Scheme | None]:
        names = spellings(module)
        return (scheme for pattern, scheme in self.rules if any(pattern.match(name) for name in names))


def spellings(module: str) -> list[str]:
    """A config may call a module what transformers does, or what the file does."""
    path = f"{module}."
    saved = [old + path.removeprefix(new) for old, new in RENAMED_PREFIXES.items() if path.startswith(new)]
    return [module, *(name.removesuffix(".") for name in saved)]
