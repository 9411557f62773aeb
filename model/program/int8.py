"""int8 weights: each run of GROUP values along the depth shares one float16 scale."""

import torch
import torch.nn.functional as F

GROUP = 64
CHUNK = 2048  # rows at a time, which bounds the float32 copies


def in_groups(weight: torch.Tensor) -> torch.Tensor:
    """[width, depth] -> float32 [width, group, GROUP], padded with zeros."""
    return F.pad(weight.float(), (0, -weight.shape[1] % GROUP)).contiguous().unflatten(1, (-1, GROUP))


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[width, depth] -> int8 [width, group, GROUP], padded with zeros, and the scales [width, group]."""
    values, scales = [], []
    for rows in weight.split(CHUNK):
        groups = in_groups(rows)
        scales.append((groups.abs().amax(2) / 127).clamp(min=2**-24).half())
        values.append((groups / scales[-1][..., None]).round_().clamp_(-127, 127).to(torch.int8))
    return torch.cat(values), torch.cat(scales)


def rounded(weight: torch.Tensor) -> torch.Tensor:
    """The float32 weight that the int8 one stands for."""
    values, scales = quantize(weight)
    return (values * scales[..., None].float()).flatten(1)[:, : weight.shape[1]]
