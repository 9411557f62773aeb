"""The host's own cost of a step: scheduling, staging, collecting and framing, with a back end that returns at once."""

import time
from collections.abc import Callable

import numpy as np

from ....model.backends.cuda.staging import RESULT, Layout, Stage
from ....model.batch import Batch, Capacity, Result
from ...engine.engine import Engine
from ...engine.protocol import Request
from ...ipc.framing import frame

VOCAB_SIZE = 50_000


class InstantBackend:
    overlaps = True
    capacity = Capacity(max_context=1024, block_size=16, num_blocks=16_384, max_rows=2048, max_samples=256)

    def __init__(self) -> None:
        layout = Layout(self.capacity, VOCAB_SIZE)
        results = np.zeros((self.capacity.max_samples, RESULT.itemsize // 4), np.int32)
        self.stage = Stage(layout, np.zeros(layout.size, np.int32), results)

    def launch(self, batch: Batch) -> Callable[[], Result]:
        self.stage.write(batch, len(batch.tokens))
        return lambda: self.stage.read(len(batch.sample_rows))


def seconds_a_step(batch: int) -> float:
    """The mean over the steps in which the whole batch decodes, 128 tokens in and 256 out."""
    engine, times = Engine(InstantBackend(), VOCAB_SIZE), []
    for index, prompt in enumerate(np.random.default_rng(0).integers(VOCAB_SIZE, size=(batch, 128)).tolist()):
        engine.add(Request(index, prompt, 256))
    while engine.busy:
        start = time.perf_counter()
        frame(updates := engine.step())
        if len(updates) == batch:
            times.append(time.perf_counter() - start)
    return float(np.mean(times))


if __name__ == "__main__":
    one, many = (1e6 * float(np.median([seconds_a_step(batch) for _ in range(5)])) for batch in (1, 256))
    print(f"host: {one:.0f} µs a step for one sequence, and {(many - one) / 255:.2f} µs for each further one")
