"""int8 weights: each run of GROUP values along the depth shares one float16 scale."""

import torch
import torch.nn.functional as F

GROUP = 64
BYTES_PER_WEIGHT = 1 + 2 / GROUP
ROWS_AT_ONCE = 2048  # bounds the float32 copies
SMALLEST_SCALE = 2**-24  # that float16 holds


def in_groups(weight: torch.Tensor) -> torch.Tensor:
    """[width, depth] -> float32 [width, group, GROUP], padded with zeros."""
    padded = F.pad(weight.float(), (0, -weight.shape[1] % GROUP))
    return padded.contiguous().unflatten(1, (-1, GROUP))


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[width, depth] -> int8 [width, group, GROUP], padded with zeros, and the scales [width, group]."""
    all_codes = []
    all_scales = []
    for rows in weight.split(ROWS_AT_ONCE):
        groups = in_groups(rows)
        scales = (groups.abs().amax(2) / 127).clamp(min=SMALLEST_SCALE).half()
        codes = (groups / scales[..., None]).round_().clamp_(-127, 127)
        all_codes.append(codes.to(torch.int8))
        all_scales.append(scales)
    return torch.cat(all_codes), torch.cat(all_scales)


def rounded(weight: torch.Tensor) -> torch.Tensor:
    """The float32 weight that the int8 one stands for."""
    codes, scales = quantize(weight)
    padded = (codes * scales[..., None].float()).flatten(1)
    return padded[:, : weight.shape[1]]
