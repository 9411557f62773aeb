"""Read a Program's weights into one block of memory, in the layout that kernels/linear.py describes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F

from ...arithmetic import ceil_div
from ...program.int8 import GROUP, in_groups, quantize
from ...program.ops import Experts, Linear
from ...program.program import Program
from ...program.weight import Weight
from ..progress import with_progress
from .coding import CodedWeight, can_be_coded
from .kernels.codes import CodedPanels
from .kernels.integers import LOW_STEPS, STORED_GROUP
from .kernels.linear import PackedWeight
from .kernels.panels import write_panels
from .kernels.tiles import STRIP
from .memory import allocate
from .outliers import column_factors
from .simd.pointers import Pointer
from .simd.target import LANES

WEIGHT_NORM = 507  # of a group, in steps of the high byte; it leaves room for a rough step's error
PANELS_AT_ONCE = 8  # so that the copies stay in the cache
SAMPLED_EXPERTS = 4  # a layer's experts share their input, and so its factors, which these few decide


class PackedWeights:
    def __init__(self, program: Program, dtype: torch.dtype) -> None:
        """`dtype` is float32, int16 or int8. Unless it is float32, quantized weights keep their own codes."""
        self.in_integers = dtype != torch.float32
        mixtures = [op for op in program.ops if isinstance(op, Experts)]
        self.mixture_of = {up: op for op in mixtures for up in op.ups}
        self.down_of = {up: down for op in mixtures for up, down in zip(op.ups, op.downs, strict=True)}
        gated = {op.weight for op in program.ops if isinstance(op, Linear) and op.gated} | self.mixture_of.keys()
        # What to multiply a product's input by, to make up for its weight's columns. See outliers.py.
        self.factors: dict[Weight | Experts, torch.Tensor | None] = {}
        for op in mixtures:
            if op.clamps_up or op.biases:  # an up could not then take over its down's factors
                self.factors |= dict.fromkeys(op.downs)

        coded = weights_to_code(program, gated) if self.in_integers else set()
        self.places: dict[Weight, PackedWeight] = {}
        plane_size = 0
        for weight in program.weights:
            if weight not in coded:
                depth = ceil_div(weight.depth, GROUP) * STORED_GROUP if self.in_integers else weight.depth
                self.places[weight] = PackedWeight(plane_size, depth, ceil_div(weight.width, STRIP), CodedPanels())
                plane_size += size_of(self.places[weight])
        in_planes = list(self.places)

        num_planes = dtype.itemsize if self.in_integers else 1
        size = num_planes * plane_size
        self.coded: dict[Weight, CodedWeight] = {}  # they follow the planes
        for weight in program.weights:
            if weight in coded:
                self.coded[weight] = own = CodedWeight(weight, weight in gated, start=size)
                self.places[weight] = PackedWeight(size, weight.depth, ceil_div(weight.width, STRIP), own.panels)
                size = int(own.starts[-1])

        memory = allocate(size, torch.int8 if self.in_integers else dtype)
        self.start = Pointer.to(memory.view(torch.uint8) if coded else memory)
        self.planes = memory[: num_planes * plane_size].view(num_planes, plane_size)
        self._pack_planes(in_planes, gated)
        self._pack_codes(memory.numpy())

    def _pack_codes(self, memory: np.ndarray) -> None:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            writes = {weight: pool.submit(coded.write, memory) for weight, coded in self.coded.items()}
            for weight in with_progress(writes):
                writes[weight].result()
        write_panels.write_checksums()

    def _pack_planes(self, weights: list[Weight], gated: set[Weight]) -> None:
        # Each expert's down comes before its up, which takes over its factors.
        downs = set(self.down_of.values())
        for weight in with_progress(sorted(weights, key=lambda weight: weight not in downs)):
            place = self.places[weight]
            out = self.planes[:, place.offset : place.offset + size_of(place)]
            if self.in_integers:
                pack_integers(in_panels(self._read_evened(weight), weight in gated), out)
            else:
                panels = in_panels(weight.read(), weight in gated).mT
                out.view(panels.shape).copy_(panels)

    def _read_evened(self, weight: Weight) -> torch.Tensor:
        tensor = weight.read()
        mixture = self.mixture_of.get(weight)
        owner = mixture or weight
        if owner not in self.factors:
            sample = [up.read() for up in mixture.ups[:SAMPLED_EXPERTS]] if mixture else [tensor]
            self.factors[owner] = column_factors(*sample)
        factors = self.factors[owner]
        if factors is not None:
            # bfloat16 has the range for it, and so needs no wider copy.
            tensor = tensor / factors.to(torch.bfloat16 if tensor.dtype == torch.bfloat16 else torch.float32)

        # One op quantizes all the experts' inner rows, so each up applies its own down's factors.
        down_factors = self.factors[self.down_of[weight]] if mixture else None
        if down_factors is not None:
            for_gate_and_up = torch.cat([torch.ones_like(down_factors), down_factors])
            tensor = tensor * for_gate_and_up[:, None]
        return tensor


def weights_to_code(program: Program, gated: set[Weight]) -> set[Weight]:
    """Those that are kept as their file has them. A layer's experts share their input, and so must be all or none."""
    coded = {weight for weight in program.weights if can_be_coded(weight, weight in gated)}
    for op in program.ops:
        if isinstance(op, Experts) and not coded.issuperset(op.ups + op.downs):
            coded.difference_update(op.ups + op.downs)
    return coded


def size_of(place: PackedWeight) -> int:
    return place.num_strips * STRIP * place.depth


def in_panels(weight: torch.Tensor, gated: bool) -> torch.Tensor:
    """[width, depth] -> [panel, LANES, depth], padded with zeros to whole strips. A gate's panels take every other."""
    if not gated:
        missing = -len(weight) % STRIP  # even padding with none would copy, and a table may take gigabytes
        return (F.pad(weight, (0, 0, 0, missing)) if missing else weight).unflatten(0, (-1, LANES))
    halves = weight.unflatten(0, (2, -1))
    padded = F.pad(halves, (0, 0, 0, -halves.shape[1] % LANES))
    return padded.unflatten(1, (-1, LANES)).transpose(0, 1).flatten(0, 1)


def to_words(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As `quantize`, but to int16s whose high bytes are in steps of the scale."""
    groups = in_groups(weight)
    for_peak = groups.abs().amax(2) / 127
    for_norm = torch.linalg.vector_norm(groups, dim=2) / WEIGHT_NORM
    scales = (torch.maximum(for_peak, for_norm) * 1.001 + 2**-24).half()  # never rounded down
    fifteen_bits = (groups * (LOW_STEPS / scales.float())[..., None]).round_().to(torch.int16)
    return fifteen_bits * 2, scales


def pack_integers(panels: torch.Tensor, out: torch.Tensor) -> None:
    """From [panel, LANES, depth] to one plane or two."""
    has_low_bytes = len(out) == 2
    planes = out.unflatten(1, (len(panels), -1, STORED_GROUP * LANES))  # [plane, panel, group, byte]
    for some, some_out in zip(panels.split(PANELS_AT_ONCE), planes.split(PANELS_AT_ONCE, dim=1), strict=True):
        columns = some.flatten(0, 1)
        codes, scales = to_words(columns) if has_low_bytes else quantize(columns)

        # [panel, half, quad, lane, group, pair] -> [panel, group, pair, quad, half, lane], which is `byte_of`
        pairs = codes.view(torch.int32 if has_low_bytes else torch.int16)
        pairs = pairs.view(len(some), 2, -1, 4, *pairs.shape[1:]).permute(0, 4, 5, 2, 1, 3)
        codes = pairs.flatten(2).contiguous().view(codes.dtype)
        some_out[0, ..., : GROUP * LANES] = codes >> 8 if has_low_bytes else codes
        if has_low_bytes:
            some_out[1, ..., : GROUP * LANES] = codes

        by_group = scales.view(len(some), LANES, -1).mT.flatten()
        some_out[0, ..., GROUP * LANES :] = by_group.view(torch.int8).view(len(some), -1, 2 * LANES)
