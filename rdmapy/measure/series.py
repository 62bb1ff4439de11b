"""Pacing pings of any kind, and their statistics."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator

from rdmapy._base.statistics import Histogram

# Someone who presses Ctrl-C on a ping that is this late has seen it get lost.
_GIVEN_UP_SECONDS = 1.0
# Enough for every tenth of a microsecond up to 2 ms, and for five digits beyond.
_SIGNIFICANT_BITS = 16


class Statistics:
    """How many pings were sent and answered, and their times to a tenth of a microsecond."""

    def __init__(self) -> None:
        self.sent = 0
        self._times = Histogram(_SIGNIFICANT_BITS)

    @property
    def received(self) -> int:
        return self._times.count

    def add(self, seconds: float | None) -> None:
        """None stands for a ping that was lost."""
        self.sent += 1
        if seconds is not None:
            self._times.add(round(seconds * 1e7) * 100)

    def measure(self, ping: Callable[[], float | None]) -> float | None:
        """Count one call of `ping`, whether it returns or raises."""
        began = time.monotonic()
        try:
            seconds = ping()
        except KeyboardInterrupt:
            self.sent += time.monotonic() - began > _GIVEN_UP_SECONDS
            raise
        except Exception:
            self.sent += 1
            raise
        self.add(seconds)
        return seconds

    @property
    def microseconds(self) -> dict[str, float] | None:
        """Min, median, p99 (by nearest rank) and max. None if nothing was received."""
        times = self._times
        if not times.count:
            return None
        return {
            "min": times.smallest / 1000,
            # Rounding undoes the buckets. The median may lie half way between two tenths.
            "median": round(times.median() / 50) / 20,
            "p99": round(times.percentile(99) / 100) / 10,
            "max": times.largest / 1000,
        }


def paced(count: int | None, interval: float) -> Iterator[int]:
    """The numbers from 0, `interval` seconds apart. A slow turn is not made up for by a burst."""
    due = 0.0
    for sequence in itertools.count() if count is None else range(count):
        if interval:
            time.sleep(max(due - time.monotonic(), 0))
            due = time.monotonic() + interval
        yield sequence
