"""How much of a schema that is not strict is enforced."""

from enum import IntEnum


class Detail(IntEnum):
    """Each is tried if llguidance refuses the grammar of the one before."""

    ALL = 0
    WHAT_COMPILES = 1  # each single value loses keywords until llguidance takes it
    SHAPE = 2  # keys and types
    ANY_JSON = 3  # only the type of the whole
