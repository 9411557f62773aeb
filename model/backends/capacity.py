"""Share out the memory that the weights leave among the three kinds of cache."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ..arithmetic import ceil_div
from ..batch import Capacity
from ..errors import StartupError
from ..options import BackendOptions
from ..program.program import Program
from .cache import CacheLayout
from .resources import bytes_of_weights, check_weights_fit

LARGEST_SHARE = 0.75  # of the memory that the weights leave, for one context: buffers and requests need some too
KEPT_BUSY = 0.5  # of the usual window blocks and states, however long the model's own context is
LEAST_STATES = 8
# There is a further state for as many tokens as have keys and values of its size, within these bounds.
LEAST_TOKENS_PER_STATE = 16
MOST_TOKENS_PER_STATE = 256
STATES_PER_INTERVAL = 4  # one is the interval's snapshot. The rest are for running sequences and the ends of turns


def wanted_context(program: Program, options: BackendOptions) -> int:
    context = options.max_context or min(program.max_positions, options.context_cap or program.max_positions)
    if context > program.max_positions:
        raise StartupError(f"--max-context {context} is past the model's own limit of {program.max_positions}")
    return context


@dataclass(frozen=True)
class Sizes:
    """What a cache takes. `busy` is how many of its blocks its window blocks and states are to keep up with.

    Short sequences need those in step with their blocks. One long sequence needs only a few.
    """

    layout: CacheLayout
    max_rows: int
    state_budget: float  # bytes

    @property
    def block_bytes(self) -> int:
        layout = self.layout
        return layout.item_size * layout.block_stride or torch.int32.itemsize * layout.block_size  # then only tokens

    @property
    def window_block_bytes(self) -> int:
        return self.layout.item_size * self.layout.window_stride

    @property
    def state_bytes(self) -> int:
        return torch.float32.itemsize * self.layout.state_stride

    @property
    def tokens_per_state(self) -> int:
        tokens = self.state_bytes * self.layout.block_size // self.block_bytes
        return min(max(tokens, LEAST_TOKENS_PER_STATE), MOST_TOKENS_PER_STATE)

    def num_window_blocks(self, num_blocks: int, busy: int) -> int:
        layout = self.layout
        if not layout.window:
            return 0
        for_a_window = ceil_div(layout.window, layout.block_size) + 3  # its ends are ragged, and one more is kept
        for_two_steps = ceil_div(2 * self.max_rows, layout.block_size)  # one may be in flight
        return min(num_blocks, max(busy, for_a_window + for_two_steps))

    def num_states(self, busy: int) -> int:
        if not self.state_bytes:
            return 0
        wanted = LEAST_STATES + busy * self.layout.block_size // self.tokens_per_state
        return max(min(wanted, int(self.state_budget // self.state_bytes)), LEAST_STATES)

    def total(self, num_blocks: int, busy: int) -> int:
        window_bytes = self.num_window_blocks(num_blocks, busy) * self.window_block_bytes
        return num_blocks * self.block_bytes + window_bytes + self.num_states(busy) * self.state_bytes


def plan_capacity(
    program: Program,
    options: BackendOptions,
    layout: CacheLayout,
    *,
    item_size: int,  # of a weight
    max_rows: int,
    max_samples: int,
    free_bytes: int,
    cache_share: float,
) -> Capacity:
    """Size the cache at `cache_share` of what the weights leave, or more if one context needs it.

    One full context must always fit. Unless the operator chose its length, it shrinks until it does.
    """
    context = wanted_context(program, options)
    max_rows = options.step_tokens or max_rows
    weight_bytes = bytes_of_weights(program, options, item_size) + options.later_bytes
    room = free_bytes - weight_bytes
    own_room = room / (1 + options.num_later_models)
    sizes = Sizes(layout, max_rows, state_budget=own_room * cache_share)
    check_weights_fit(weight_bytes + sizes.total(1, busy=0), free_bytes, program, options)

    def most_blocks(limit: int, budget: float, busy: int = 0) -> int:
        return max(largest(limit, lambda count: sizes.total(count, busy), budget), 1)

    block_size = layout.block_size
    blocks_in_context = ceil_div(context, block_size)
    largest_budget = own_room * max(cache_share, LARGEST_SHARE)
    if options.cache_tokens:
        num_blocks = usual = ceil_div(options.cache_tokens, block_size)
        if sizes.total(num_blocks, busy=0) > room:
            most_tokens = most_blocks(num_blocks, room) * block_size
            raise StartupError(f"not enough memory for that cache: use --cache-tokens {most_tokens} or less")
    else:
        useful = options.cache_cap // block_size if options.cache_cap else 2 * max_samples * blocks_in_context
        usual = largest(useful, lambda count: sizes.total(count, busy=count), own_room * cache_share)
        if options.max_context:
            num_blocks = max(usual, most_blocks(blocks_in_context, room))
        else:  # a context that nobody asked for may not crowd out short sequences
            num_blocks = max(usual, most_blocks(blocks_in_context, largest_budget, busy=int(KEPT_BUSY * usual)))
    busy = largest(usual, lambda count: sizes.total(num_blocks, busy=count), largest_budget)

    if num_blocks < blocks_in_context:
        tokens = num_blocks * block_size
        if options.max_context:
            raise StartupError(f"the cache has no memory for a context of {context} tokens: use --max-context {tokens}")
        context = tokens
    if program.encoder:  # its input is never cut up
        max_rows = max(max_rows, context)
    capacity = Capacity(
        max_context=context,
        block_size=block_size,
        num_blocks=num_blocks,
        max_rows=max_rows,
        max_samples=min(max_samples, max_rows),
        has_encoder=bool(program.encoder),
        window=layout.window,
        num_window_blocks=sizes.num_window_blocks(num_blocks, busy),
        block_bytes=sizes.block_bytes,
        window_block_bytes=sizes.window_block_bytes,
    )
    if not sizes.state_bytes:
        return capacity
    return replace(
        capacity,
        num_states=sizes.num_states(busy),
        snapshot_interval=STATES_PER_INTERVAL * sizes.tokens_per_state,
        state_bytes=sizes.state_bytes,
    )


def largest(limit: int, bytes_for: Callable[[int], int], budget: float) -> int:
    """The largest count, up to `limit`, that keeps within the budget; or 0."""
    return bisect_right(range(1, limit + 1), budget, key=bytes_for)
