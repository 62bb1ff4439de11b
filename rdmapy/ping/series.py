"""Pacing pings of any kind, and their statistics."""

from __future__ import annotations

import bisect
import collections
import itertools
import time
from collections.abc import Callable, Iterator

# Someone who presses Ctrl-C on a ping that is this late has seen it get lost.
_GIVEN_UP_SECONDS = 1.0


class Statistics:
    """Times are counted by the tenth of a microsecond, so an endless run does not keep growing."""

    def __init__(self) -> None:
        self.sent = 0
        self.received = 0
        self._tenths: collections.Counter[int] = collections.Counter()

    def add(self, seconds: float | None) -> None:
        """None stands for a ping that was lost."""
        self.sent += 1
        if seconds is not None:
            self.received += 1
            self._tenths[round(seconds * 1e7)] += 1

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
        if not self._tenths:
            return None
        times = sorted(self._tenths)
        ranks = list(itertools.accumulate(self._tenths[tenths] for tenths in times))
        count = ranks[-1]

        def at(rank: int) -> int:
            return times[bisect.bisect_left(ranks, rank)]

        return {
            "min": times[0] / 10,
            "median": (at((count + 1) // 2) + at(count // 2 + 1)) / 20,
            "p99": at(-(-99 * count // 100)) / 10,
            "max": times[-1] / 10,
        }


def paced(count: int | None, interval: float) -> Iterator[int]:
    """The numbers from 0, `interval` seconds apart. A slow turn is not made up for by a burst."""
    due = 0.0
    for sequence in itertools.count() if count is None else range(count):
        if interval:
            time.sleep(max(due - time.monotonic(), 0))
            due = time.monotonic() + interval
        yield sequence
