"""The host's own cost of a step: scheduling, staging, collecting and framing, with a back end that returns at once."""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np

from ....model.backends.cuda.staging import RESULT, Layout, Stage, words_in
from ....model.backends.cuda.tasks import NUM_PARTIALS, TaskPlanner
from ....model.batch import Batch, Capacity, Result
from ...engine.engine import Engine
from ...engine.protocol import Request
from ...ipc.framing import frame

VOCAB_SIZE = 50_000
PROMPT_TOKENS = 128
OUTPUT_TOKENS = 256
LARGE_BATCH = 256
TRIALS = 5


class InstantBackend:
    """Does what the CUDA back end does on the host, and launches nothing."""

    overlaps = True
    capacity = Capacity(max_context=1024, block_size=16, num_blocks=16_384, max_rows=2048, max_samples=LARGE_BATCH)
    planner = TaskPlanner(narrow_rows=4, wide_rows=32, narrow_until=16, num_partials=NUM_PARTIALS, enough_tiles=17)

    def __init__(self) -> None:
        layout = Layout(self.capacity, VOCAB_SIZE)
        results = np.zeros((self.capacity.max_samples, words_in(RESULT)), np.int32)
        self.stage = Stage(layout, np.zeros(layout.size, np.int32), results)

    def launch(self, batch: Batch) -> Callable[[], Result]:
        self.stage.write(batch, len(batch.tokens), self.planner)
        return lambda: self.stage.read(len(batch.sample_rows))


def main(arguments: list[str] | None = None) -> None:
    argparse.ArgumentParser(prog="redpoll bench host", description=__doc__).parse_args(arguments)
    alone = microseconds_per_step(batch_size=1)
    together = microseconds_per_step(batch_size=LARGE_BATCH)
    each_further = (together - alone) / (LARGE_BATCH - 1)
    print(f"host: {alone:.0f} µs a step for one sequence, and {each_further:.2f} µs for each further one")


def microseconds_per_step(batch_size: int) -> float:
    return 1e6 * statistics.median(mean_step_seconds(batch_size) for _ in range(TRIALS))


def mean_step_seconds(batch_size: int) -> float:
    """Run one batch to its end. Only the steps in which every sequence decodes are counted."""
    engine = Engine(InstantBackend(), VOCAB_SIZE)
    prompts = np.random.default_rng(0).integers(VOCAB_SIZE, size=(batch_size, PROMPT_TOKENS))
    for index, prompt in enumerate(prompts.tolist()):
        engine.add(Request(index, prompt, OUTPUT_TOKENS))
    seconds = []
    while engine.busy:
        start = time.perf_counter()
        updates = engine.step()
        frame(updates)
        if len(updates) == batch_size:
            seconds.append(time.perf_counter() - start)
    return statistics.fmean(seconds)


if __name__ == "__main__":  # for a GPU host that lacks the packages that the `redpoll` command needs
    main()
