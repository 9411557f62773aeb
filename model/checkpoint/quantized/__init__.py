"""Quantized safetensors. The schemes and settings need no torch, so a model is refused before it is downloaded."""
