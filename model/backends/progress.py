"""Say how far a load has come."""

import logging
import time
from collections.abc import Collection, Iterator

from ..checkpoint.reader import Weight

log = logging.getLogger("redpoll.loading")
INTERVAL = 2  # seconds


def with_progress(weights: Collection[Weight]) -> Iterator[Weight]:
    total = sum(weight.width * weight.depth for weight in weights)
    done, due = 0, time.monotonic()
    for weight in weights:
        if time.monotonic() >= due:
            log.info("loading %s million weights: %d%%", f"{total / 1e6:,.0f}", 100 * done // total)
            due = time.monotonic() + INTERVAL
        yield weight
        done += weight.width * weight.depth
