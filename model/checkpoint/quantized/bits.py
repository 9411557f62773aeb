"""Small integers out of the 32-bit words that they are packed in."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...arithmetic import ceil_div

WORD_BITS = 32
AWQ_SHIFTS = [0, 16, 4, 20, 8, 24, 12, 28]  # a word holds the even outputs of its eight, then the odd ones


def words_for(count: int, bits: int) -> int:
    return ceil_div(count * bits, WORD_BITS)


def dense_copy(tensor: Tensor) -> Tensor:
    """A view of a file would keep all of its pages in memory."""
    return tensor.clone(memory_format=torch.contiguous_format)


def transposed_copy(columns: Tensor) -> Tensor:
    """Of a few columns of a wide matrix. They are gathered first, because its rows compete for the same cache lines."""
    return dense_copy(dense_copy(columns).T)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """uint8 [row, count]. Each row of `words` is one stream of bits, the lowest first."""
    stream = dense_copy(words).view(torch.uint8)
    if bits == 8:
        codes = stream
    elif bits == 4:
        pairs = stream.to(torch.int16)
        pairs |= pairs << 4
        codes = pairs.bitwise_and_(0x0F0F).view(torch.uint8)
    else:
        codes = unpack_any_width(stream, bits)
    return codes[:, :count].contiguous()


def unpack_any_width(stream: Tensor, bits: int) -> Tensor:
    """Every `bits` bytes hold eight codes."""
    runs = pad(stream, (0, -stream.shape[1] % bits)).unflatten(1, (-1, bits))
    codes = []
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        codes.append(code)
    return torch.stack(codes, dim=2).flatten(1) & (2**bits - 1)


def unpack_awq(words: Tensor) -> Tensor:
    """From [input, output / 8] to uint8 [output, input]."""
    by_output = transposed_copy(words)
    codes = torch.empty(len(by_output), len(AWQ_SHIFTS), len(words), dtype=torch.uint8)
    for index, shift in enumerate(AWQ_SHIFTS):
        codes[:, index] = by_output >> shift
    return codes.bitwise_and_(0x0F).flatten(0, 1)
