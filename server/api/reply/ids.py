"""Ids for requests, replies and tool calls."""

import secrets

RANDOM_BYTES = 12


def new_id(prefix: str = "") -> str:
    return prefix + secrets.token_hex(RANDOM_BYTES)
