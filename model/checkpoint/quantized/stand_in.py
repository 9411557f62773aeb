"""Random weights in the format that a config implies, to size a quantized model before it is downloaded."""

import zlib

import torch

from ...arithmetic import ceil_div
from ...program.quantized import Quantized, QuantizedPart
from ...program.weight import Weight
from .scheme import Quantization
from .weights import integer_format

LARGEST_WEIGHT = 0.03


def random_quantized(quantization: Quantization, name: str, width: int, depth: int) -> Weight | None:
    """None if the real one would not stay quantized in memory."""
    scheme = quantization.expected_scheme(name.removesuffix(".weight"))
    if scheme is None or scheme.is_float:
        return None
    form = integer_format(scheme.bits, scheme.group or depth, torch.float16, scheme.is_symmetric)

    def read(start: int, end: int) -> Quantized:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        # Each row is a window on one run of codes, so it is the same whichever rows are read with it.
        run = torch.randint(2**form.bits, (width + depth,), dtype=torch.uint8, generator=generator)
        codes = run.unfold(0, depth, 1)[start:end].contiguous()
        shape = (end - start, ceil_div(depth, form.group))
        scales = torch.full(shape, LARGEST_WEIGHT / form.zero, dtype=form.scale_dtype)
        if scheme.is_symmetric:
            return Quantized(form, codes, scales)
        return Quantized(form, codes, scales, offsets=-scales, offset_multipliers=torch.zeros(shape, dtype=torch.int8))

    order = torch.arange(depth, dtype=torch.int32).flip(0) if scheme.is_reordered else None
    return Weight.quantized(QuantizedPart(form, width, read), depth, torch.bfloat16, order)
