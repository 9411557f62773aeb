"""Random weights in each kind of quantized format, and small Programs that use them."""

import torch

from redpoll.model.arithmetic import ceil_div
from redpoll.model.backends import create_backend
from redpoll.model.batch import lone_batch
from redpoll.model.options import BackendOptions
from redpoll.model.program.builder import ProgramBuilder
from redpoll.model.program.optimize import optimize
from redpoll.model.program.quantized import Format, Quantized, QuantizedPart
from redpoll.model.program.weight import Weight

ROWS = 61
TWO_LEVELS = {"has_multipliers": True, "has_offsets": True, "has_offset_multipliers": True}
FORMATS = {
    "4 bits": Format(4, 32, 32, zero=8),
    "4 bits, two levels": Format(4, 32, 256, **TWO_LEVELS),
    "4 bits, zero points": Format(4, 128, 128, torch.bfloat16, zero=8, has_offsets=True, has_offset_multipliers=True),
    "5 bits": Format(5, 32, 32, has_offsets=True),
    "6 bits": Format(6, 16, 256, zero=32, has_multipliers=True),
    "2 bits": Format(2, 16, 256, **TWO_LEVELS),
    "8 bits": Format(8, 32, 32, zero=128),
    "8 bits, long groups": Format(8, 192, 192, torch.float32, zero=128),
    "a table": Format(4, 32, 256, zero=128, table=(*range(1, 240, 16), 255), has_multipliers=True),
}


def random_quantized(form, width, depth, largest=False, input_order=None):
    """With `largest`, every code is."""
    codes = torch.randint(2**form.bits - 1 if largest else 0, 2**form.bits, (width, depth), dtype=torch.uint8)
    size = 0.3 / (255 if form.table else 2**form.bits)

    def floats(size):
        return (size * (torch.rand(width, ceil_div(depth, form.span)) - 0.3)).to(form.scale_dtype)

    def integers():
        return torch.randint(-64, 64, (width, ceil_div(depth, form.group)), dtype=torch.int8)

    tensors = [
        codes,
        floats(size / 40 if form.has_multipliers else size),
        integers() if form.has_multipliers else None,
        floats(0.002 if form.has_offset_multipliers else 0.1) if form.has_offsets else None,
        integers() if form.has_offset_multipliers else None,
    ]

    def read(start, end):
        return Quantized(form, *(each if each is None else each[start:end] for each in tensors))

    return Weight.quantized(QuantizedPart(form, width, read), depth, torch.float16, input_order)


def plain(tensor):
    return Weight(*tensor.shape, tensor.dtype, lambda: tensor)


class Compiled:
    """A function of Rows, whose input for token n is row n of a table."""

    def __init__(self, table, write, backend="cpu", **options):
        builder = ProgramBuilder()
        self.program = optimize(builder.finish(write(builder.embed(table)).select(), max_positions=64, task="embed"))
        self.backend = create_backend(self.program, BackendOptions(backend, cache_tokens=64, step_tokens=64, **options))

    def __call__(self, tokens=range(ROWS)):
        batch = lone_batch(list(tokens), 0, len(tokens), first_sampled=0, block_size=self.backend.capacity.block_size)
        batch.encodes = True
        return torch.tensor(self.backend.launch(batch)().vectors)

    @property
    def coded(self):
        """On the CPU."""
        return self.backend.lowering.weights.coded


def assert_close(found, expected, tolerance):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * expected.abs().max().item())
