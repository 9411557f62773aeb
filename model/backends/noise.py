"""Sampling noise. It depends on nothing but its arguments, so a seeded request repeats under any load."""

from typing import Any

NOISE_RANGE = 2.0**31


def noise_bits(seed_low: Any, seed_high: Any, position: Any, token: Any) -> Any:
    """Hash non-negative int64s to 31 random bits. It uses only operators: torch, numba and Triton all run it."""
    bits = (seed_low + position * 0x61C88647) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 15)) + token * 0x61C88647) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD + seed_high) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return (bits ^ (bits >> 15)) >> 1
