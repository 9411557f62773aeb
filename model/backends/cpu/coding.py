"""Rearrange a quantized weight's codes and scales into the panels that kernels/codes.py describes. No value changes."""

from dataclasses import replace
from functools import cache
from math import gcd

import numpy as np
import torch

from ...arithmetic import ceil_div, round_up
from ...program.quantized import Format, Quantized, QuantizedPart
from ...program.weight import Weight
from .kernels.codes import CHUNK, CODINGS, CodedPanels, PanelFormat, ScaleType
from .kernels.panels import write_panels
from .simd.codes import RUN_BYTES, SLICE, Coding
from .simd.pointers import NULL, Pointer
from .simd.target import LANES
from .table import as_array

WEIGHTS_AT_ONCE = 1 << 20  # so that the copies stay in the cache


def coding_for(form: Format) -> Coding | None:
    """The one with the fewest bits that can hold it."""
    fitting = [
        coding
        for coding in CODINGS
        if coding.bits >= form.bits and form.group % coding.group == 0 and coding.has_table == bool(form.table)
    ]
    return min(fitting, default=None)


def can_be_coded(weight: Weight, gated: bool) -> bool:
    """A panel has one format, so each part must begin at a panel's start, and so must a gated weight's second half."""
    borders = [part.width for part in weight.parts[:-1]] + ([weight.width // 2] if gated else [])
    has_codings = bool(weight.parts) and all(coding_for(part.format) for part in weight.parts)
    return has_codings and all(border % LANES == 0 for border in borders)


class ChunkLayout:
    """How one format is stored."""

    def __init__(self, form: Format) -> None:
        coding = coding_for(form)
        assert coding
        self.coding = coding
        self.form = replace(form, bits=coding.bits, group=coding.group, span=gcd(form.span, CHUNK))
        float_bytes = CHUNK // self.form.span * LANES * form.scale_dtype.itemsize
        multiplier_bytes = CHUNK // coding.group * LANES
        multipliers_at = float_bytes * (1 + form.has_offsets)
        offset_multipliers_at = multipliers_at + multiplier_bytes * form.has_multipliers
        slices_at = offset_multipliers_at + multiplier_bytes * form.has_offset_multipliers
        self.record = PanelFormat(
            coding=CODINGS.index(coding),
            bits=coding.bits,
            most_rows=coding.most_rows,
            group_shift=coding.group.bit_length() - 1,
            span_shift=self.form.span.bit_length() - 1,
            scale_type=ScaleType[str(form.scale_dtype).removeprefix("torch.")],
            zero=form.zero,
            table=Pointer.to(np.array(form.table, np.uint8)) if form.table else NULL,
            offsets_at=float_bytes * form.has_offsets,
            multipliers_at=multipliers_at * form.has_multipliers,
            offset_multipliers_at=offset_multipliers_at * form.has_offset_multipliers,
            slices_at=slices_at,
            chunk_size=slices_at + CHUNK // SLICE * coding.bits * RUN_BYTES,
        )
        self.packed_record = as_array([self.record])

    def panel_size(self, depth: int) -> int:
        slice_bytes = self.coding.bits * RUN_BYTES
        return ceil_div(depth, CHUNK) * self.record.slices_at + ceil_div(depth, SLICE) * slice_bytes

    def write(self, rows: Quantized, memory: np.ndarray, starts: np.ndarray) -> None:
        """Each panel goes to its own start in the memory."""
        width, depth = rows.codes.shape
        num_panels = ceil_div(width, LANES)
        num_chunks = ceil_div(depth, CHUNK)

        def by_chunk(numbers: torch.Tensor, given_for: int, stored_for: int) -> np.ndarray:
            """From one for each `given_for` weights of a row, to bytes as [panel, chunk, number, lane]."""
            array = numbers.view(torch.int16 if numbers.itemsize == 2 else numbers.dtype).numpy()
            array = array.repeat(given_for // stored_for, axis=1) if given_for != stored_for else array
            array = padded(array, num_panels * LANES, num_chunks * CHUNK // stored_for)
            by_lane = array.reshape(num_panels, LANES, -1).transpose(0, 2, 1)
            return np.ascontiguousarray(by_lane).reshape(num_panels, num_chunks, -1).view(np.uint8)

        floats = [each for each in (rows.scales, rows.offsets) if each is not None]
        integers = [each for each in (rows.multipliers, rows.offset_multipliers) if each is not None]
        fields = [by_chunk(each, rows.format.span, self.form.span) for each in floats]
        fields += [by_chunk(each, rows.format.group, self.form.group) for each in integers]

        headers = np.concatenate(fields, axis=2).view(np.int32)
        quads = padded(rows.codes.numpy(), num_panels * LANES, round_up(depth, SLICE)).view(np.int32)
        pointers = map(Pointer.to, (headers, quads, memory, starts))
        write_panels.compiled(self.packed_record.ctypes.data, num_panels, depth, *pointers)


layout_of = cache(ChunkLayout)


def padded(array: np.ndarray, num_rows: int, num_columns: int) -> np.ndarray:
    array = array[:, :num_columns]
    if array.shape == (num_rows, num_columns):
        return np.ascontiguousarray(array)
    return np.pad(array, [(0, num_rows - array.shape[0]), (0, num_columns - array.shape[1])])


class CodedWeight:
    """Where each of a weight's panels lies. A gate's panels take every other place."""

    def __init__(self, weight: Weight, gated: bool, start: int) -> None:
        self.weight = weight
        num_panels = round_up(ceil_div(weight.width, LANES), 2)
        self.places = np.arange(num_panels)  # of the panels, in the order of their columns
        if gated:
            self.places = self.places.reshape(-1, 2).T.flatten()
        layouts = [layout_of(part.format) for part in weight.parts]
        counts = [part.width // LANES for part in weight.parts[:-1]]
        counts.append(num_panels - sum(counts))

        formats = np.empty(num_panels, np.int64)
        sizes = np.empty(num_panels, np.int64)
        formats[self.places] = np.repeat([layout.packed_record.ctypes.data for layout in layouts], counts)
        sizes[self.places] = np.repeat([layout.panel_size(weight.depth) for layout in layouts], counts)
        self.starts = np.cumsum([start, *sizes])
        self.panels = CodedPanels(Pointer.to(self.starts), Pointer.to(formats))

    def write(self, memory: np.ndarray) -> None:
        first_panel = 0
        for part in self.weight.parts:
            self._write_part(part, self.starts[self.places[first_panel:]], memory)
            first_panel += part.width // LANES

    def _write_part(self, part: QuantizedPart, starts: np.ndarray, memory: np.ndarray) -> None:
        rows_at_once = round_up(ceil_div(WEIGHTS_AT_ONCE, self.weight.depth), LANES)
        for row in range(0, part.width, rows_at_once):
            rows = part.read(row, min(row + rows_at_once, part.width))
            layout_of(part.format).write(rows, memory, starts[row // LANES :])
