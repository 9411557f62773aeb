"""Read a compiled kernel's machine code (SASS): its loops, its loads, and what it overwrites too early."""

import re
import subprocess
import tempfile
from functools import cached_property
from typing import NamedTuple

import networkx
import triton

LABEL = re.compile(r"(\.L_x_\d+):")
INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(@\S+\s+)?(\S+)\s*(.*?)\s*;")
LOAD_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}  # or else 4
REGISTERS_OF_AN_OPERAND = 4  # a thread's share of a wgmma's 64 by 16 left operand
MOST_GROUPS_IN_FLIGHT = 8  # older ones are counted as one
LEAST_MULTIPLIES = 64  # in a loop that is a product without tensor cores


class Instruction(NamedTuple):
    name: str  # such as LDG
    modifiers: list[str]  # such as E and 128
    operands: list[str]
    is_conditional: bool

    def __str__(self):
        return f"{'.'.join([self.name, *self.modifiers])} {', '.join(self.operands)}"

    @property
    def load_bytes(self):
        """That each thread reads from global memory."""
        if self.name not in ("LDG", "LDGSTS"):
            return 0
        return next((LOAD_BYTES[modifier] for modifier in self.modifiers if modifier in LOAD_BYTES), 4)

    @property
    def written_registers(self):
        """The result is the first operand that is not a predicate. A store has an address there."""
        result = next((operand for operand in self.operands if not re.fullmatch(r"U?P[\dT]", operand)), "")
        if self.name.endswith("SETP") or self.name in ("R2P", "BAR", "WARPSYNC"):  # they only read it
            return frozenset()
        if {"128", "4"} & set(self.modifiers):
            return registers_from(result, 4)
        is_pair = {"64", "2", "WIDE"} & set(self.modifiers) or (self.name == "CS2R" and "32" not in self.modifiers)
        return registers_from(result, 2 if is_pair else 1)

    @property
    def registers_read_later(self):
        """A wgmma reads its left operand, if that is in registers, at some time before it is waited for."""
        if not self.name.endswith("GMMA"):
            return frozenset()
        return registers_from(self.operands[1], REGISTERS_OF_AN_OPERAND)


def registers_from(operand, count):
    match = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return frozenset(range(int(match[1]), int(match[1]) + count) if match else ())


class MachineCode:
    def __init__(self, text):
        self.instructions = []
        labels = {}
        for line in text.splitlines():
            if match := LABEL.match(line):
                labels[match[1]] = len(self.instructions)
            elif match := INSTRUCTION.match(line):
                name, *modifiers = match[2].split(".")
                self.instructions.append(Instruction(name, modifiers, match[3].split(", "), bool(match[1])))

        self.flow = networkx.DiGraph()  # from each instruction's index to those that may run next
        self.flow.add_nodes_from(range(len(self.instructions)))
        for index, instruction in enumerate(self.instructions):
            targets = re.findall(r"\.L_x_\d+", " ".join(instruction.operands))
            if instruction.name in ("BRA", "BRX"):
                self.flow.add_edges_from((index, labels[target]) for target in targets)
            always_leaves = instruction.name in ("BRA", "EXIT", "RET") and not instruction.is_conditional
            has_condition_operand = instruction.name == "BRA" and len(instruction.operands) > 1
            if (has_condition_operand or not always_leaves) and index + 1 < len(self.instructions):
                self.flow.add_edge(index, index + 1)

    @staticmethod
    def of(kernel):
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", file.name]
            return MachineCode(subprocess.run(command, capture_output=True, text=True, check=True).stdout)

    @cached_property
    def loops(self):
        """The natural loops, each as the set of its instructions' indices."""
        dominators = networkx.immediate_dominators(self.flow, 0)

        def dominates(head, index):
            while index not in (head, 0):
                index = dominators[index]
            return index == head

        bodies = {}
        for tail, head in self.flow.edges:
            if head <= tail and tail in dominators and dominates(head, tail):
                without_head = networkx.restricted_view(self.flow, [head], [])
                body = {head} if head == tail else {head, tail} | networkx.ancestors(without_head, tail)
                bodies[head] = bodies.get(head, set()) | body
        return list(bodies.values())

    @property
    def product_loops(self):
        """The innermost loops that multiply matrices, each as a list of its instructions."""
        return self._innermost([loop for loop in self.loops if self._is_product(loop)])

    @property
    def unrolled_product(self):
        """A short product has no loop left. This is all the code up to its last multiply."""
        multiplies = [index for index, each in enumerate(self.instructions) if each.name.endswith("MMA")]
        multiplies = multiplies or [index for index, each in enumerate(self.instructions) if each.name == "FFMA"]
        return self.instructions[: multiplies[-1] + 1]

    @property
    def innermost_loops(self):
        return self._innermost(self.loops)

    def _is_product(self, loop):
        names = [self.instructions[index].name for index in loop]
        multiplies_from_shared = names.count("FFMA") >= LEAST_MULTIPLIES and "LDS" in names
        return multiplies_from_shared or any(name.endswith("MMA") for name in names)

    def _innermost(self, loops):
        innermost = [loop for loop in loops if not any(other < loop for other in loops)]
        return [[self.instructions[index] for index in sorted(loop)] for loop in innermost]

    def races(self):
        """Instructions that write to a register which, on some path, an asynchronous wgmma may still be reading.

        A state is the registers of each group of wgmmas in flight, oldest first. The last group is not yet committed.
        """
        if not any(instruction.registers_read_later for instruction in self.instructions):
            return []
        found = {}
        seen = set()
        pending = [(0, (frozenset(),))]
        while pending:
            index, groups = state = pending.pop()
            if state in seen:
                continue
            seen.add(state)
            instruction = self.instructions[index]
            if any(instruction.written_registers & group for group in groups):
                found[index] = instruction
            groups = groups_after(instruction, groups)
            pending += [(successor, groups) for successor in self.flow[index]]
        return list(found.values())


def groups_after(instruction, groups):
    *committed, open_group = groups
    if instruction.name.endswith("GMMA"):
        open_group |= instruction.registers_read_later
        if "gsb0" in instruction.operands:  # it is the last of its group
            committed.append(open_group)
            open_group = frozenset()
    elif instruction.name == "WARPGROUP" and "DEPBAR" in instruction.modifiers and not instruction.is_conditional:
        num_left = int(instruction.operands[-1], 16)
        committed = committed[-num_left:] if num_left else []
    if len(committed) > MOST_GROUPS_IN_FLIGHT:
        committed[:2] = [committed[0] | committed[1]]
    return (*committed, open_group)
