"""Where each method keeps a weight's codes, scales and zero points. A weight is scale * (code - zero point)."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ...arithmetic import ceil_div
from ...errors import StartupError
from ..dtypes import FLOATS
from .bits import AWQ_SHIFTS, WORD_BITS, transposed_copy, unpack, unpack_awq, words_for
from .module import Module, Stored
from .scheme import Scheme

WORDS = ["I32"]


class Layout(ABC):
    """Its tensors are checked at once. Each method reads the outputs from a start to an end, with a row for each."""

    stored_scales: Stored

    def __init__(self, module: Module, scheme: Scheme, width: int, depth: int) -> None:
        self.scheme = scheme
        self.width = width
        self.depth = depth
        self.bits = scheme.bits
        self.middle = 2 ** (scheme.bits - 1)  # the zero point of symmetric weights
        self.group = scheme.group or depth
        self.num_groups = ceil_div(depth, self.group)
        self.is_symmetric = scheme.is_symmetric
        self.group_index: Stored | None = None  # each input's group, if they are not in order
        self.find_tensors(module)

    @abstractmethod
    def find_tensors(self, module: Module) -> None: ...

    @abstractmethod
    def codes(self, start: int, end: int) -> Tensor:
        """uint8 [row, depth]. For FP8 they are its bits."""

    @abstractmethod
    def scales(self, start: int, end: int) -> Tensor:
        """[row, group]."""

    @abstractmethod
    def zero_points(self, start: int, end: int) -> Tensor:
        """uint8 [row, group]. Only asymmetric weights need have them."""

    def find_group_index(self, module: Module, suffix: str) -> None:
        if not module.has(suffix):
            return
        stored = module[suffix].checked(["I32", "I64"], self.depth)
        groups = stored.whole()
        is_unset = (groups == -1).all()  # as compressed-tensors marks it
        if is_unset or self._are_in_order(groups):
            return
        if groups.min() < 0 or groups.max() >= self.num_groups:
            raise StartupError(f"tensor {stored.key} names a group outside the {self.num_groups} that there are")
        self.group_index = stored

    def input_order(self) -> Tensor | None:
        """One that makes neighbours of each group's inputs. None if they are already, or if no order would."""
        if not self.group_index:
            return None
        groups, order = self.group_index.whole().sort(stable=True)
        return order.int() if self._are_in_order(groups) else None

    def _are_in_order(self, groups: Tensor) -> bool:
        return bool((groups == torch.arange(self.depth) // self.group).all())

    def words_of(self, start: int, end: int) -> tuple[int, int]:
        """The words that hold these outputs, where outputs are packed. Every 32nd output starts a word."""
        return start // WORD_BITS * self.bits, words_for(end, self.bits)

    def unpack_outputs(self, words: Tensor, start: int, end: int) -> Tensor:
        """From [group, words_of(start, end)] to [row, group]."""
        skipped = start % WORD_BITS
        return unpack(words, self.bits, skipped + end - start)[:, skipped:].T


class OutputsLast(Layout):
    """What AWQ and GPTQ share: `qweight`, `scales` and `qzeros`, with the outputs along the columns."""

    def find_tensors(self, module: Module) -> None:
        self.qweight = module["qweight"].checked(WORDS, *self.packed_shape())
        self.stored_scales = module["scales"].checked(list(FLOATS), self.num_groups, self.width)
        self.qzeros = module["qzeros"].checked(WORDS, self.num_groups, words_for(self.width, self.bits))
        self.find_group_index(module, "g_idx")
        if self.is_symmetric:  # their libraries go by the stored zero points, whatever the config says
            self.is_symmetric = bool((self.zero_points(0, self.width) == self.middle).all())

    @abstractmethod
    def packed_shape(self) -> tuple[int, int]: ...

    def scales(self, start: int, end: int) -> Tensor:
        return transposed_copy(self.stored_scales.columns(start, end))


class Awq(OutputsLast):
    """The GEMM layout: a word holds eight outputs."""

    def packed_shape(self) -> tuple[int, int]:
        return self.depth, words_for(self.width, self.bits)

    def codes(self, start: int, end: int) -> Tensor:
        return self._unpack(self.qweight, start, end)

    def zero_points(self, start: int, end: int) -> Tensor:
        return self._unpack(self.qzeros, start, end)

    def _unpack(self, stored: Stored, start: int, end: int) -> Tensor:
        first_word, skipped = divmod(start, len(AWQ_SHIFTS))
        words = stored.columns(first_word, words_for(end, self.bits))
        return unpack_awq(words)[skipped : skipped + end - start]


class Gptq(OutputsLast):
    """A word holds neighbouring inputs' codes, or neighbouring outputs' zero points."""

    def packed_shape(self) -> tuple[int, int]:
        return words_for(self.depth, self.bits), self.width

    def codes(self, start: int, end: int) -> Tensor:
        return unpack(transposed_copy(self.qweight.columns(start, end)), self.bits, self.depth)

    def zero_points(self, start: int, end: int) -> Tensor:
        stored = self.unpack_outputs(self.qzeros.columns(*self.words_of(start, end)), start, end)
        if self.scheme.method == "gptq_v2":
            return stored
        return (stored + 1) & (2**self.bits - 1)  # the first version stores one less, and 0 wraps round


class OutputsFirst(Layout):
    """compressed-tensors and FP8: `weight` or `weight_packed`, with a scale for each block of rows and columns."""

    def find_tensors(self, module: Module) -> None:
        self.is_packed = module.has("weight_packed") and not self.scheme.is_float
        if self.is_packed:
            self.weight = module["weight_packed"].checked(WORDS, self.width, words_for(self.depth, self.bits))
        else:
            dtype = "F8_E4M3" if self.scheme.is_float else "I8"
            self.weight = module["weight"].checked([dtype], self.width, self.depth)
        self.block_rows = self.scheme.block_rows or self.width
        self._find_scales(module)
        self.find_group_index(module, "weight_g_idx")
        if not self.is_symmetric:
            self._find_zero_points(module)

    def codes(self, start: int, end: int) -> Tensor:
        rows = self.weight.rows(start, end)
        if self.is_packed:
            return unpack(rows, self.bits, self.depth)
        return rows.view(torch.uint8) if self.scheme.is_float else self._unsigned(rows, self.weight)

    def scales(self, start: int, end: int) -> Tensor:
        return self._for_each_row(self.stored_scales, start, end)

    def zero_points(self, start: int, end: int) -> Tensor:
        stored = self.stored_zero_points
        if stored.dtype in WORDS:
            return self.unpack_outputs(stored.rows(*self.words_of(start, end)).T, start, end)
        return self._unsigned(self._for_each_row(stored, start, end), stored)

    def _find_scales(self, module: Module) -> None:
        is_fp8_method = self.scheme.method == "fp8"
        # Despite its name, weight_scale_inv multiplies too.
        scales = module["weight_scale_inv" if is_fp8_method and not module.has("weight_scale") else "weight_scale"]
        if is_fp8_method and scales.is_scalar:  # a config with no block size may mean this, or the default size
            self.block_rows = self.width
            self.group = self.depth
            self.num_groups = 1
        self.stored_scales = self._checked_blocks(scales, [*FLOATS, "F8_E8M0"] if self.scheme.is_float else [*FLOATS])

    def _find_zero_points(self, module: Module) -> None:
        stored = module["weight_zero_point"]
        if stored.dtype in WORDS and self.block_rows == 1:
            self.stored_zero_points = stored.checked(WORDS, words_for(self.width, self.bits), self.num_groups)
        else:
            self.stored_zero_points = self._checked_blocks(stored, ["I8"])

    def _checked_blocks(self, stored: Stored, dtypes: list[str]) -> Stored:
        shape = [ceil_div(self.width, self.block_rows), self.num_groups]
        if shape == [1, 1] and stored.is_scalar:  # with any number of dimensions
            shape = stored.shape
        return stored.checked(dtypes, *shape)

    def _for_each_row(self, stored: Stored, start: int, end: int) -> Tensor:
        if stored.is_scalar:
            return stored.whole().reshape(1, 1).repeat(end - start, 1)
        first = start // self.block_rows
        blocks = stored.rows(first, ceil_div(end, self.block_rows))
        return blocks[torch.arange(start, end) // self.block_rows - first]

    def _unsigned(self, signed: Tensor, source: Stored) -> Tensor:
        codes = signed.view(torch.uint8) + self.middle  # which wraps round
        if self.bits < 8 and codes.max() >= 2**self.bits:
            raise StartupError(f"tensor {source.key} holds a value that does not fit in {self.bits} bits")
        return codes


LAYOUTS: dict[str, type[Layout]] = {
    "awq": Awq,
    "gptq": Gptq,
    "gptq_v2": Gptq,
    "compressed-tensors": OutputsFirst,
    "fp8": OutputsFirst,
}
