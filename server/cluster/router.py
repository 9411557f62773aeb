"""Choose the replica that holds the most of a prompt, unless it is overloaded."""

from collections import OrderedDict

from ..engine.protocol import Request

STRIDE = 16  # tokens


def fingerprints(request: Request) -> list[int]:
    """Of each longer prefix. A collision costs only a worse choice: the engines compare tokens."""
    prints = [hash((request.model, request.tenant))]
    for end in range(STRIDE, len(request.prompt) + 1, STRIDE):
        prints.append(hash((prints[-1], *request.prompt[end - STRIDE : end])))
    return prints[1:]


class PrefixMemory:
    """The prefixes that one replica was sent lately, about as many as its cache holds."""

    def __init__(self, cache_tokens: int) -> None:
        self.size = cache_tokens // STRIDE
        self.prints: OrderedDict[int, None] = OrderedDict()

    def note(self, prints: list[int]) -> None:
        for each in reversed(prints):
            self.prints[each] = None
            self.prints.move_to_end(each)
        while len(self.prints) > self.size:
            self.prints.popitem(last=False)

    def count(self, prints: list[int]) -> int:
        return next((index for index, each in enumerate(prints) if each not in self.prints), len(prints))


def choose(held: list[int], loads: list[int]) -> int:
    """Among replicas that are not overloaded, each request in progress counts against a little of the prefix."""
    allowed = [index for index, load in enumerate(loads) if load <= 2 * min(loads) + 8]
    return max(allowed, key=lambda index: held[index] - loads[index] / 2)
