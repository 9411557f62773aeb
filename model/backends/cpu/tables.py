"""The records through which Python tells the kernels what to do. Arrays are given by address, 0 for none."""

from enum import IntEnum
from typing import Any

import numpy as np

Record = Any


class Kind(IntEnum):
    EMBED = 0
    SELECT = 1
    NORM = 2
    LINEAR = 3
    STORE = 4
    ATTEND = 5
    SAMPLE = 6
    QUANTIZE = 7
    POOL = 8
    ROUTE = 9
    DISPATCH = 10
    COMBINE = 11


def _record(integers: str, floats: str = "") -> np.dtype:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in floats.split()]
    return np.dtype(fields, align=True)


# One op. `weight` is an offset into the packed weights, and `depth` is as stored there; rows are `stride` floats apart.
# An op has `copies` rows for each of the step's, unless it is one expert's product, whose rows `routes` bounds.
# `factors` even out the channels; see outliers.py.
OP = _record(
    "kind selected x x_stride y y_stride input_stride may_be_private width depth"
    " weight positions next_linear bias activation gated residual"
    " scale shift key_scale key_shift factors layer window over_input mean"
    " copies routes picks top_k renormalized",
    "epsilon key_epsilon score_scale",
)

# What stays the same in every step, where the Result goes, and the step's Batch.
STEP = _record(
    "num_heads num_kv_heads head_size values_at scales_at page_size block_stride rotations history"
    " scratch scratch_stride private_at"
    " sampled logprobs top_tokens top_logprobs edits tiles num_tiles"
    " plane_size low_bytes low_pace activation_norm"
    " first_op last_op input_lengths"
    " num_rows num_sequences num_samples num_blocks"
    " tokens positions table_starts block_tables sequence_starts sample_rows sampling targets"
)

# A sample's bias and mask.
EDIT = _record("num_biases bias_tokens bias_values mask")
