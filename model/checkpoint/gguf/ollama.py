"""Ollama converts Gemma 3 itself. Its files hold the vision tower too, and leave out what its own engine assumes."""

from typing import Any

from .header import Header
from .metadata import Metadata

VISION_TENSORS = ("v.", "mm.")
VISION_KEYS = ("gemma3.vision.", "gemma3.mm.")
RENAMED_KEYS = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
}
ASSUMED = {"gemma3.attention.layer_norm_rms_epsilon": 1e-6, "gemma3.rope.freq_base": 1e6}
# All but the smallest models reach this context, by scaling.
SCALED_CONTEXT = 131072
ASSUMED_SCALING = {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}


def in_standard_form(header: Header) -> Header:
    """As llama.cpp's converter would have written it."""
    metadata = header.metadata
    if not any(key in RENAMED_KEYS or key.startswith(VISION_KEYS) for key in metadata.values):
        return header
    is_scaled = metadata.number("gemma3.context_length") >= SCALED_CONTEXT
    values: dict[str, Any] = ASSUMED | (ASSUMED_SCALING if is_scaled else {})
    for key, value in metadata.values.items():
        if not key.startswith(VISION_KEYS):
            values[RENAMED_KEYS.get(key, key)] = value
    tensors = {name: tensor for name, tensor in header.tensors.items() if not name.startswith(VISION_TENSORS)}
    return Header(Metadata(metadata.path, values), tensors)
