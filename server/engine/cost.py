"""How long a step takes, learnt from the steps so far."""

import math

SMOOTH_SECONDS = 0.1  # the longest that a step should keep a stream waiting
MIN_CHUNK_ROWS = 32  # a prompt read in smaller chunks would waste most of each step

KNEE_SHARPNESS = 2.5  # 1 would add the two terms, and infinity would take the larger
INITIAL_KNEE_ROWS = 6  # where the two terms are taken to be equal, when there is only one step to go by
LEARNING_RATE = 0.1
MAX_LOG_ERROR = 0.5  # so that a stall counts for little


class StepCost:
    """A step's seconds by its rows: flat while it waits for memory, proportional once it waits for arithmetic.

    The estimate is a smooth maximum of `floor` and `per_row * rows`.
    """

    def __init__(self) -> None:
        self.floor = 0.0  # seconds; 0 until a step has been observed
        self.per_row = 0.0  # seconds
        # The rows that fit in SMOOTH_SECONDS, by the latest large step alone: a row's cost grows with its position.
        self.smooth_rows = MIN_CHUNK_ROWS

    def seconds(self, rows: float) -> float:
        return (self.floor**KNEE_SHARPNESS + (self.per_row * rows) ** KNEE_SHARPNESS) ** (1 / KNEE_SHARPNESS)

    def observe(self, rows: int, seconds: float) -> None:
        if rows >= MIN_CHUNK_ROWS:
            self.smooth_rows = max(int(SMOOTH_SECONDS * rows / seconds), MIN_CHUNK_ROWS)
        if not self.floor:
            self.per_row = seconds / (rows + INITIAL_KNEE_ROWS)
            self.floor = INITIAL_KNEE_ROWS * self.per_row

        # Each term is corrected in proportion to its share of the estimate.
        estimate = self.seconds(rows)
        correction = LEARNING_RATE * min(math.log(seconds / estimate), MAX_LOG_ERROR)
        floor_share = (self.floor / estimate) ** KNEE_SHARPNESS
        self.floor *= math.exp(correction * floor_share)
        self.per_row *= math.exp(correction * (1 - floor_share))
