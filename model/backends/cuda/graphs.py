"""CUDA graphs, one for each bucket of rows, and the copies to and from the card."""

from collections.abc import Callable

import torch

from ...batch import Batch, Result
from .launch import Launch
from .memory import Memory
from .staging import Stage
from .tasks import TaskPlanner

Graph = Callable[[], None]
FINER_BUCKETS_FROM = 128  # rows, from where a step is bound by arithmetic, so that padding costs time


def bucket_sizes(max_rows: int) -> list[int]:
    """Powers of two, and the sizes halfway between the large ones."""
    sizes = []
    power = 1
    while power < max_rows:
        sizes.append(power)
        if power >= FINER_BUCKETS_FROM:
            sizes.append(power + power // 2)
        power *= 2
    return [size for size in sizes if size < max_rows] + [max_rows]


def capture(launches: list[Launch], device: torch.device) -> Graph:
    def run() -> None:
        for launch in launches:
            launch()

    if device.type != "cuda":  # Triton's interpreter
        return run
    run()  # kernels cannot be compiled or loaded during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


class PinnedStep:
    """Pinned memory for one step's input and result, which are copied to the card and back without waiting."""

    def __init__(self, memory: Memory) -> None:
        on_card = memory.device.type == "cuda"
        self.memory = memory
        self.words = torch.zeros(memory.words.shape, dtype=torch.int32, pin_memory=on_card)
        self.results = torch.zeros(memory.results.shape, dtype=torch.int32, pin_memory=on_card)
        vector_width = 0 if memory.program.decoder else memory.program.output.width
        self.stage = Stage(memory.layout, self.words.numpy(), self.results.numpy(), vector_width)
        self.done = torch.cuda.Event() if on_card else None

    def run(self, batch: Batch, bucket: int, planner: TaskPlanner, graph: Graph) -> Callable[[], Result]:
        self._wait()  # the card may still be reading this memory for an earlier step
        num_words = self.stage.write(batch, bucket, planner)
        num_samples = len(batch.sample_rows)
        self.memory.words[:num_words].copy_(self.words[:num_words], non_blocking=True)
        graph()
        self.results.copy_(self.memory.results, non_blocking=True)
        if self.done:
            self.done.record()

        def result() -> Result:
            self._wait()
            return self.stage.read(num_samples)

        return result

    def _wait(self) -> None:
        if self.done:
            self.done.synchronize()
