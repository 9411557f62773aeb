"""gpt-oss's experts: for each 32 weights, 16 bytes of 4-bit floats and one of exponent."""

from functools import partial

import torch
from torch import Tensor

from ...errors import StartupError
from ...program.quantized import Quantized, QuantizedPart
from ...program.weight import Weight
from ..gguf.blocks import BLOCK_TYPES, mxfp4_scales
from .module import Stored

FORMAT = BLOCK_TYPES["MXFP4"].format


def stacked_weights(blocks: Stored, exponents: Stored, count: int, depth: int, order: Tensor) -> list[Weight]:
    """`order` has the stored row of each output."""
    if depth % FORMAT.group:
        raise StartupError(f"tensor {blocks.key} cannot hold rows of {depth}, which config.json implies")
    shape = count, len(order), depth // FORMAT.group
    blocks.checked(["U8"], *shape, FORMAT.group // 2)
    exponents.checked(["U8"], *shape)

    def read(index: int, start: int, end: int) -> Quantized:
        packed, own_exponents = (each.rows(index, index + 1)[0, order[start:end]] for each in (blocks, exponents))
        codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)
        scales = torch.from_numpy(mxfp4_scales(own_exponents.numpy())).view(FORMAT.scale_dtype)
        return Quantized(FORMAT, codes, scales)

    parts = [QuantizedPart(FORMAT, len(order), partial(read, index)) for index in range(count)]
    return [Weight.quantized(part, depth, torch.bfloat16) for part in parts]
