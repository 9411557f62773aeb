"""The values in a quantization_config, checked one by one."""

import json
from collections.abc import Sequence
from typing import Any

from ...errors import StartupError

Settings = dict[str, Any]


def unsupported(key: str, value: Any) -> StartupError:
    setting = key if isinstance(value, dict) else f"{key}: {json.dumps(value)}"
    return StartupError(f"{setting} in quantization_config is not supported")


def refuse_if_set(settings: Settings, *keys: str) -> None:
    for key in keys:
        if settings.get(key):
            raise unsupported(key, settings[key])


def one_of(settings: Settings, key: str, allowed: Sequence[Any], default: Any = None) -> Any:
    """A null stands for the default, and a name may be in either case."""
    given = default if settings.get(key) is None else settings[key]
    value = given.lower() if isinstance(given, str) else given
    if value not in allowed:
        raise unsupported(key, given)
    return allowed[allowed.index(value)]  # 4, where the file has 4.0


def group_size(settings: Settings, default: int | None = None) -> int | None:
    """None if a group is a whole row."""
    size = settings.get("group_size", default)
    if size == -1:
        return None
    if not is_size(size):
        raise unsupported("group_size", size)
    return size


def block_shape(key: str, shape: Any) -> tuple[int, int]:
    if not (isinstance(shape, list) and len(shape) == 2 and all(map(is_size, shape))):
        raise unsupported(key, shape)
    return shape[0], shape[1]


def is_size(value: Any) -> bool:
    return type(value) is int and value > 0
