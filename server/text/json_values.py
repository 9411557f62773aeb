"""Helpers for parsed JSON that came from a client, and so may have any shape."""

from typing import Any

Json = dict[str, Any]


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def as_dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def measure(value: Any) -> tuple[int, int]:
    """How deep a value nests, and how many objects it holds. It goes level by level, so no depth is too great."""
    depth = 0
    num_objects = 0
    level = [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = []
        for container in containers:
            if isinstance(container, dict):
                num_objects += 1
                level += container.values()
            else:
                level += container
    return depth, num_objects
