"""Say how far a load has come."""

import logging
import time
from collections.abc import Collection, Iterator

from ..program.weight import Weight

log = logging.getLogger("redpoll.loading")
INTERVAL_SECONDS = 2


def with_progress(weights: Collection[Weight]) -> Iterator[Weight]:
    total = sum(weight.size for weight in weights)
    done = 0
    due = time.monotonic()
    for weight in weights:
        if time.monotonic() >= due:
            log.info("loading %s million weights: %d%%", f"{total / 1e6:,.0f}", 100 * done // total)
            due = time.monotonic() + INTERVAL_SECONDS
        yield weight
        done += weight.size
