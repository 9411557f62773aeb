"""A checkpoint's quantized matrices, as Weights with the file's values exactly."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import StartupError
from ...program.quantized import Format, Quantized, QuantizedPart
from ...program.weight import Weight, read_by_rows
from ..dtypes import FLOATS
from ..names import current_name
from .layouts import LAYOUTS, Layout, OutputsFirst
from .module import Module, Places, Stored
from .settings import read_quantization

PACKED = ("qweight", "weight_packed")  # each stands in for a module's `weight`
NARROW_DTYPES = ("I8", "F8_E4M3")
AFTER_ACTIVATION = ("dense_4h_to_h", "c_proj")  # GPT-NeoX's and StarCoder's
# By code. On a CPU, looking them up is several times as fast as torch's conversion.
FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()


class QuantizedWeights:
    """The tensors say whether a module is quantized, and the config says how."""

    def __init__(self, config: dict[str, Any], places: Places) -> None:
        self.quantization = read_quantization(config)
        self.places = places
        self.dtype = model_dtype(config)

    def packed_names(self) -> dict[str, str]:
        """The name of each packed tensor, by the name of the weight that it stands for."""
        paths = (name.rpartition(".") for name in self.places)
        return {f"{module}.weight": f"{module}.{suffix}" for module, _, suffix in paths if suffix in PACKED}

    def matrix(self, stored: Stored, width: int, depth: int, transposed: bool) -> Weight | None:
        """None if `stored` is a plain matrix. `transposed` says how a plain one would be stored."""
        name, _, suffix = current_name(stored.key).rpartition(".")
        if suffix not in PACKED and stored.dtype not in NARROW_DTYPES:
            return None
        scheme = self.quantization and self.quantization.stored_scheme(name)
        if not scheme or scheme.method not in LAYOUTS:
            raise StartupError(f"tensor {stored.key} is {stored.dtype}, but no quantization_config describes it")
        if transposed and LAYOUTS[scheme.method] is OutputsFirst:  # AWQ and GPTQ pack a Conv1D as they do a Linear
            raise StartupError(f"tensor {stored.key} is a Conv1D's, which {scheme.method} has no layout for")
        layout = LAYOUTS[scheme.method](Module(name, self.places), scheme, width, depth)
        order = layout.input_order()
        if scheme.is_float or (layout.group_index and order is None):
            return Weight(width, depth, self.dtype, partial(dequantize, layout))
        form = integer_format(layout.bits, layout.group, FLOATS[layout.stored_scales.dtype], layout.is_symmetric)
        part = QuantizedPart(form, width, partial(read_rows, layout, form, order))
        return Weight.quantized(part, depth, self.dtype, order)

    def with_input_scales(self, name: str, weight: Weight) -> Weight:
        """In an MLP with no gate, AWQ divides the activation by `act.scales`. The next matrix takes that over."""
        mlp, _, last = name.removesuffix(".weight").rpartition(".")
        activation = Module(f"{mlp}.act", self.places)
        if last not in AFTER_ACTIVATION or not activation.has("scales"):
            return weight
        scales = activation["scales"].checked(list(FLOATS), weight.depth)
        return weight.transformed(lambda matrix: matrix.float() / scales.whole().float())


def model_dtype(config: dict[str, Any]) -> torch.dtype:
    name = config.get("dtype") or config.get("torch_dtype")
    return {"bfloat16": torch.bfloat16, "float32": torch.float32}.get(str(name), torch.float16)


def integer_format(bits: int, group: int, scale_dtype: torch.dtype, is_symmetric: bool) -> Format:
    return Format(
        bits=bits,
        group=group,
        span=group,
        scale_dtype=scale_dtype,
        zero=2 ** (bits - 1),
        has_offsets=not is_symmetric,
        has_offset_multipliers=not is_symmetric,
    )


def read_rows(layout: Layout, form: Format, order: Tensor | None, start: int, end: int) -> Quantized:
    codes = layout.codes(start, end)
    if order is not None:
        codes = torch.from_numpy(codes.numpy().take(order.numpy(), axis=1))
    scales = layout.scales(start, end)
    if layout.is_symmetric:
        return Quantized(form, codes, scales)
    shifts = (layout.zero_points(start, end).short() - form.zero).to(torch.int8).contiguous()
    return Quantized(form, codes, scales, offsets=-scales, offset_multipliers=shifts)


def dequantize(layout: Layout) -> Tensor:
    """For what a Format cannot express: FP8, and groups of unlike sizes."""
    groups = layout.group_index.whole().long() if layout.group_index else None

    def for_each_input(by_group: Tensor) -> Tensor:
        if groups is not None:
            return by_group.float().index_select(1, groups)
        return by_group.float().repeat_interleave(min(layout.group, layout.depth), dim=1)[:, : layout.depth]

    def rows(start: int, end: int) -> Tensor:
        codes = layout.codes(start, end)
        if layout.scheme.is_float:
            levels = torch.from_numpy(FP8_VALUES.take(codes.numpy()))
        elif layout.is_symmetric:
            levels = codes.float() - layout.middle
        else:
            levels = codes.float() - for_each_input(layout.zero_points(start, end))
        return levels * for_each_input(layout.scales(start, end))

    return read_by_rows(rows, layout.width, layout.depth)
