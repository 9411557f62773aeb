"""Choose the replica that holds the most of a prompt, unless it is overloaded."""

from collections import OrderedDict

from ..engine.protocol import Request

TOKENS_PER_HASH = 16
# A replica is overloaded if it has more requests than this many times the least loaded one's, plus the margin.
OVERLOAD_FACTOR = 2
OVERLOAD_MARGIN = 8
HASHES_PER_REQUEST = 0.5  # how much of a matching prefix each request in progress cancels out


def prefix_hashes(request: Request) -> list[int]:
    """One for each longer prefix of the prompt. A collision costs only a worse choice: the engines compare tokens."""
    hashes = []
    latest = hash((request.model, request.tenant))
    for end in range(TOKENS_PER_HASH, len(request.prompt) + 1, TOKENS_PER_HASH):
        latest = hash((latest, *request.prompt[end - TOKENS_PER_HASH : end]))
        hashes.append(latest)
    return hashes


class RecentPrefixes:
    """The prefixes that one replica was sent lately, about as many as its cache holds."""

    def __init__(self, cache_tokens: int) -> None:
        self.max_hashes = cache_tokens // TOKENS_PER_HASH
        self.hashes: OrderedDict[int, None] = OrderedDict()  # the next to be forgotten is first

    def add(self, hashes: list[int]) -> None:
        for prefix_hash in reversed(hashes):  # a cache too evicts a prompt's end before its start
            self.hashes[prefix_hash] = None
            self.hashes.move_to_end(prefix_hash)
        while len(self.hashes) > self.max_hashes:
            self.hashes.popitem(last=False)

    def count_matching(self, hashes: list[int]) -> int:
        """How many of a prompt's first hashes are here."""
        for index, prefix_hash in enumerate(hashes):
            if prefix_hash not in self.hashes:
                return index
        return len(hashes)


def choose_replica(matches: list[int], loads: list[int]) -> int:
    """The best replica's index, given how many of a prompt's hashes each has, and how many requests in progress."""
    max_load = OVERLOAD_FACTOR * min(loads) + OVERLOAD_MARGIN
    candidates = [index for index, load in enumerate(loads) if load <= max_load]
    return max(candidates, key=lambda index: matches[index] - HASHES_PER_REQUEST * loads[index])
