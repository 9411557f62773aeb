"""From a stored tensor to a Weight. Rows are rearranged as raw bytes, so that a quantized one stays so."""

from collections.abc import Callable

import numpy as np
import torch

from ...program.quantized import QuantizedPart
from ...program.weight import Weight, read_by_rows
from ..dtypes import FLOATS
from .blocks import BLOCK_TYPES
from .header import StoredTensor

RowReader = Callable[[int, int], np.ndarray]  # the bytes of the rows from a start to an end


def as_weight(tensor: StoredTensor, dtype: torch.dtype, interleaved_head_size: int | None = None) -> Weight:
    """`dtype` is for a tensor that is not stored as floats."""
    width = tensor.num_rows
    depth = tensor.shape[-1]
    type_name = tensor.type.name
    read_rows: RowReader = tensor.read_rows
    if interleaved_head_size:
        read_rows = deinterleaving(read_rows, interleaved_head_size)

    if float_type := FLOATS.get(type_name):
        return Weight(width, depth, float_type, lambda: torch.from_numpy(read_rows(0, width)).view(float_type))
    if blocks := BLOCK_TYPES.get(type_name):
        part = QuantizedPart(blocks.format, width, lambda start, end: blocks.unpack(read_rows(start, end)))
        return Weight.quantized(part, depth, dtype)
    return Weight(width, depth, dtype, lambda: widen(read_rows, type_name, width, depth))


def deinterleaving(read_rows: RowReader, head_size: int) -> RowReader:
    """The file has each of RoPE's pairs side by side. An architecture takes one from each half of a head."""

    def read(start: int, end: int) -> np.ndarray:
        first = start - start % head_size
        stored = read_rows(first, end + -end % head_size)
        order = np.arange(len(stored)).reshape(-1, head_size // 2, 2).swapaxes(1, 2).reshape(-1)
        return stored[order[start - first : end - first]]

    return read


def widen(read_rows: RowReader, type_name: str, width: int, depth: int) -> torch.Tensor:
    """A rare type, in float32."""
    import gguf  # not at the top: few files need it

    def rows(start: int, end: int) -> torch.Tensor:
        return torch.from_numpy(gguf.dequantize(read_rows(start, end), gguf.GGMLQuantizationType[type_name]))

    return read_by_rows(rows, width, depth)
