"""Rewrite a Program to do the same in fewer, larger ops. It is done once, for all back ends."""

from collections import Counter, defaultdict
from dataclasses import replace

from .ops import Activation, Attend, Elementwise, Experts, Linear, Normalize, Op, RowWise, Select, Store, Value, inputs
from .program import Program

# What an op may do to its result, in the order that it does them, and the setting that leaves each undone.
EPILOGUE = {"activation": Activation.NONE, "factor": None, "gated": False, "scale": 1.0, "addend": None}


def optimize(program: Program) -> Program:
    def optimized(ops: list[Op]) -> list[Op]:
        return select_early(fuse_norms(fuse_elementwise(ops)))

    return replace(program, encoder=optimized(program.encoder), decoder=optimized(program.decoder), layer_outputs=[])


def fuse_elementwise(ops: list[Op]) -> list[Op]:
    """Move each Elementwise into the op that made its input, if nothing else reads that input."""
    num_reads = Counter(value.whole for op in ops for value in inputs(op).values())
    producers: dict[Value, Op] = {}  # in order
    for op in ops:
        while isinstance(op, Elementwise) and (fused := take_over_producer(op, producers, num_reads)):
            op = fused
        producers[op.out] = op
    return list(producers.values())


def take_over_producer(op: Elementwise, producers: dict[Value, Op], num_reads: Counter[Value]) -> Op | None:
    """Fuse the op with one of those that made its operands, if it can be, and remove that one from `producers`."""
    for ordered in operand_orders(op):
        operand = ordered.x.whole
        if fused := absorb(producers[operand], ordered, num_reads[operand]):
            del producers[operand]
            return fused
    return None


def operand_orders(op: Elementwise) -> list[Elementwise]:
    """The op, and for a plain sum or product, the same with its operands swapped."""
    if op.addend and list(epilogue_of(op)) == ["addend"]:
        return [op, replace(op, x=op.addend, addend=op.x)]
    if op.factor and list(epilogue_of(op)) == ["factor"] and op.factor.width == op.x.width:
        return [op, replace(op, x=op.factor, factor=op.x)]
    return [op]


def absorb(producer: Op, op: Elementwise, num_reads: int) -> Op | None:
    """One op that does the work of both, if there is one. `num_reads` counts the reads of the producer's output."""
    if not isinstance(producer, RowWise):
        return None
    added = epilogue_of(op)
    if isinstance(producer, Linear) and num_reads == 2 and gates(op, producer.out):
        if epilogue_of(producer):
            return None
        del added["factor"]
        return replace(producer, out=op.out, gated=True, **added)  # type: ignore[arg-type]
    if op.x is not producer.out or num_reads > 1 or not can_follow(producer, added):
        return None
    return replace(producer, out=op.out, **added)  # type: ignore[arg-type]


def epilogue_of(op: Op) -> dict[str, object]:
    """The steps of EPILOGUE that an op does, with their settings."""
    steps = ["addend"] if isinstance(op, Experts) else [step for step in EPILOGUE if hasattr(op, step)]
    return {step: getattr(op, step) for step in steps if getattr(op, step) != EPILOGUE[step]}


def can_follow(producer: Op, added: dict[str, object]) -> bool:
    """Whether the producer has a place for each added step, after all those that it does already."""
    if isinstance(producer, Experts) and "activation" in added:  # its own is inside each expert
        return False
    order = list(EPILOGUE)
    last_done = max(map(order.index, epilogue_of(producer)), default=-1)
    return all(hasattr(producer, step) and order.index(step) > last_done for step in added)


def gates(op: Elementwise, product: Value) -> bool:
    """Whether the op multiplies the first half of a product, activated, by its second half."""
    half = product.width / 2
    return (
        op.factor is not None
        and (op.x.slice_of, op.x.start, op.x.width) == (product, 0, half)
        and (op.factor.slice_of, op.factor.start, op.factor.width) == (product, half, half)
    )


def fuse_norms(ops: list[Op]) -> list[Op]:
    """Move each Normalize into the products that read it, if nothing else does."""
    readers: defaultdict[Value, list[bool]] = defaultdict(list)  # for each read, whether it is a product's input
    for op in ops:
        for name, value in inputs(op).items():
            readers[value.whole].append(isinstance(op, Linear) and name == "x" and not value.slice_of)

    moved: dict[Value, Normalize] = {}
    fused: list[Op] = []
    for op in ops:
        if isinstance(op, Normalize) and not op.addend and readers[op.out] and all(readers[op.out]):
            moved[op.out] = op
        elif isinstance(op, Linear) and op.x in moved:
            fused.append(replace(op, x=moved[op.x].x, norm=moved[op.x].norm))
        else:
            fused.append(op)
    return fused


def select_early(ops: list[Op]) -> list[Op]:
    """Move each Select up past the ops whose other rows nothing needs, such as all after the cache is written."""
    needed_in_full = values_needed_in_full(ops)
    selections: dict[Value, Value] = {}
    moved: list[Op] = []

    def selection_of(value: Value) -> Value:
        if value.slice_of:
            return replace(value, selected=True, slice_of=selection_of(value.slice_of))
        if value not in selections:
            selections[value] = Value(value.width, selected=True)
            moved.append(Select(selections[value], value))
        return selections[value]

    for op in ops:
        if op.out in needed_in_full:
            moved.append(op)
            if op.out.selected:  # a Pool's
                selections[op.out] = op.out
        elif isinstance(op, Select):
            selections[op.out] = selection_of(op.x)
        else:
            selected_inputs = {name: selection_of(value) for name, value in inputs(op).items()}
            selections[op.out] = Value(op.out.width, selected=True)
            moved.append(replace(op, out=selections[op.out], **selected_inputs))  # type: ignore[arg-type]

    output = selections.get(ops[-1].out) if ops else None
    if output and output is not moved[-1].out:  # a Program's output is its last op's, and is never a slice
        moved.append(Elementwise(Value(output.width, selected=True), output))
    return moved


def values_needed_in_full(ops: list[Op]) -> set[Value]:
    """The inputs and outputs of every op that cannot skip a row, and all that they are computed from."""
    lone_queries = {op.out for op in ops if isinstance(op, Store) and not op.keys}
    needed: set[Value] = set()
    for op in reversed(ops):
        only_reads_cache = op.out in lone_queries or (isinstance(op, Attend) and op.queries in lone_queries)
        if op.out in needed or not (isinstance(op, RowWise | Select) or only_reads_cache):
            needed.add(op.out)
            needed.update(value.whole for value in inputs(op).values())
    return needed
