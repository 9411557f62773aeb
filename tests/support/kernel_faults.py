"""What can be seen to be wrong with a compiled kernel, with no card to run it on."""

import re
from functools import cache

from redpoll.model.backends.cuda.launch import AMPERE

from .machine_code import MachineCode

MOST_SPILLS_OUTSIDE_LOOPS = 4  # in a product that is unrolled in full, where each runs only once
WIDE = 16  # bytes
LEAST_WIDE_SHARE = 0.75  # of the bytes that a product's loop loads. The rest are scales, biases and block numbers
LEAST_WIDE_SHARE_WITH_GATHER = 0.25  # T5's position bias is a small table, which each query reads from another offset


@cache
def faults_of(kernel, card):
    """Each in a few words."""
    code = MachineCode.of(kernel)
    faults = []
    if races := code.races():
        faults.append(f"a race: {len(races)} writes to a wgmma's operand, such as {races[0]}")
    if kernel.metadata.shared > card.shared_bytes:
        faults.append(f"{kernel.metadata.shared} bytes of shared memory, of {card.shared_bytes}")
    products = (code.product_loops or [code.unrolled_product]) if packings_of(kernel) else []
    num_spills = max(map(count_spills, code.product_loops + code.innermost_loops), default=0)
    if products and count_spills(products[0]) > MOST_SPILLS_OUTSIDE_LOOPS:
        num_spills = max(num_spills, count_spills(products[0]))
    if num_spills and card.capability >= AMPERE:
        faults.append(f"{num_spills} spills in a hot loop")
    if any(map(is_serialized, products)):
        faults.append("ptxas waits for each wgmma alone, as it does when other code touches their sums")
    share = min(map(wide_share, products), default=1)
    has_gather = "%position_bias:" in kernel.asm["ttir"]
    if share < (LEAST_WIDE_SHARE_WITH_GATHER if has_gather else LEAST_WIDE_SHARE):
        faults.append(f"narrow loads: only {share:.0%} of a product's bytes come {WIDE} at a time")
    return faults


def count_spills(loop):
    return sum(instruction.name in ("LDL", "STL") for instruction in loop)


def is_serialized(loop):
    ends_its_group = ["gsb0" in instruction.operands for instruction in loop if instruction.name.endswith("GMMA")]
    return len(ends_its_group) > 2 and all(ends_its_group)


def wide_share(loop):
    sizes = [instruction.load_bytes for instruction in loop]
    return sum(size for size in sizes if size >= WIDE) / sum(sizes)


@cache
def packings_of(kernel):
    """For each kind of product in it, how many neighbours along the depth a thread holds: Triton's kWidth.

    That decides which terms one tensor-core instruction adds up, and so the bits of the sum.
    """
    packings = set()
    for line in kernel.asm["ttgir"].splitlines():
        if re.search(r"= (tt\.dot|ttng\.warp_group_dot) ", line):
            if width := re.search(r"kWidth = (\d+)", line):
                packings.add(f"kWidth {width[1]}")
            elif "warp_group_dot" in line:  # from shared memory, in the order of a register's worth
                bits = re.search(r"memdesc<\d+x\d+x[a-z]+(\d+)", line)[1]
                packings.add(f"kWidth {32 // int(bits)}")
            else:
                packings.add("one term at a time")
    return frozenset(packings)
