"""A model that is split over several files. Only the first has the model's metadata."""

import re
from pathlib import Path

from ...errors import StartupError
from .header import MAX_ENTRIES, Header, read_header

PART_SUFFIX = re.compile(r"-([0-9]{5})-of-([0-9]{5})\.gguf$")
MAX_PARTS = 99_999


def part_names(name: str) -> list[str]:
    """The names of all the parts, from that of any one."""
    match = PART_SUFFIX.search(name)
    if not match or not int(match[2]):
        return [name]
    stem = name[: match.start()]
    return [f"{stem}-{number:05}-of-{match[2]}.gguf" for number in range(1, int(match[2]) + 1)]


def read_whole(path: Path) -> Header:
    """The header of a file, with the tensors of its other parts."""
    header = read_header(path)
    num_parts = header.metadata.integer("split.count", 1, most=MAX_PARTS)
    if num_parts <= 1:  # parts that were merged again have 0
        return header
    names = part_names(path.name)
    if len(names) != num_parts:
        raise StartupError(f"{path} is one of {num_parts} parts, which need names like X-00001-of-{num_parts:05}.gguf")

    parts = [header if name == path.name else read_header(path.with_name(name)) for name in names]
    for number, part in enumerate(parts):
        if part.metadata.integer("split.no", most=MAX_PARTS) != number:
            raise StartupError(f"{part.metadata.path} is not the part that its name says")
    metadata = parts[0].metadata
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    expected = metadata.integer("split.tensors.count", most=MAX_ENTRIES)
    if not len(tensors) == sum(len(part.tensors) for part in parts) == expected:
        raise StartupError(f"the parts of {path} do not hold its {expected} tensors, each once")
    return Header(metadata, tensors)
