"""What a step takes, learnt from the steps so far."""

import math

SMOOTH_SECONDS = 0.1  # the longest that a step should keep a stream waiting
FEWEST_ROWS = 32  # fewer would waste most of a step


class StepCost:
    """A step's seconds by its rows: flat while it waits for memory, proportional once it waits for arithmetic."""

    KNEE = 2.5

    def __init__(self) -> None:
        self.floor, self.per_row = 0.0, 0.0
        self.smooth_rows = (
            FEWEST_ROWS  # follows the latest large step alone, because a row's cost grows with its position
        )

    def seconds(self, rows: float) -> float:
        return (self.floor**self.KNEE + (self.per_row * rows) ** self.KNEE) ** (1 / self.KNEE)

    def observe(self, rows: int, seconds: float) -> None:
        if rows >= FEWEST_ROWS:
            self.smooth_rows = max(int(SMOOTH_SECONDS * rows / seconds), FEWEST_ROWS)
        if not self.floor:
            self.per_row = seconds / (rows + 6)
            self.floor = 6 * self.per_row
        predicted = self.seconds(rows)
        # Each term takes the error in proportion to its share, and a stall counts for little.
        error, share = 0.1 * min(math.log(seconds / predicted), 0.5), (self.floor / predicted) ** self.KNEE
        self.floor *= math.exp(error * share)
        self.per_row *= math.exp(error * (1 - share))
