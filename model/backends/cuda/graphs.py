"""CUDA graphs, one for each bucket of rows, and the copies to and from the card."""

from collections.abc import Callable

import torch

from ...batch import Batch, Result
from .launch import Launch
from .lowering import Lowering
from .staging import Stage


def bucket_sizes(max_rows: int) -> list[int]:
    """Powers of two, and from 128 up the sizes halfway between."""
    sizes = [size for power in range(20) for size in (1 << power, 3 << power >> 1 if power > 6 else 1)]
    return sorted({min(size, max_rows) for size in sizes})


def capture(launches: list[Launch], device: torch.device) -> Callable[[], None]:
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


class Courier:
    """Carries one step to the card and its result back, through pinned memory, without waiting for either."""

    def __init__(self, lowering: Lowering) -> None:
        on_card = lowering.device.type == "cuda"
        self.device_words, self.device_results = lowering.words, lowering.results
        self.words = torch.zeros(lowering.words.shape, dtype=torch.int32, pin_memory=on_card)
        self.results = torch.zeros(lowering.results.shape, dtype=torch.int32, pin_memory=on_card)
        vector_width = 0 if lowering.program.task == "generate" else lowering.program.logits.width
        self.stage = Stage(lowering.layout, self.words.numpy(), self.results.numpy(), vector_width)
        self.done = torch.cuda.Event() if on_card else None

    def run(self, batch: Batch, bucket: int, graph: Callable[[], None]) -> Callable[[], Result]:
        self._wait()  # the card may still be reading this memory for an earlier step
        size, count = self.stage.write(batch, bucket), len(batch.sample_rows)
        self.device_words[:size].copy_(self.words[:size], non_blocking=True)
        graph()
        self.results.copy_(self.device_results, non_blocking=True)
        if self.done:
            self.done.record()

        def result() -> Result:
            self._wait()
            return self.stage.read(count)

        return result

    def _wait(self) -> None:
        if self.done:
            self.done.synchronize()
