"""Long computations on the target's thread, in slices between its other work."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from time import monotonic

from rdmapy._base.event_loop import EventLoop

_SLICE_SECONDS = 0.005


class Background:
    """However many there are, the loop's other work waits for only one slice."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._waiting: collections.deque[Iterator[None]] = collections.deque()

    def add(self, steps: Iterator[None]) -> None:
        if not self._waiting:
            self._loop.call_soon(self._run_slice)
        self._waiting.append(steps)

    def _run_slice(self) -> None:
        end, steps = monotonic() + _SLICE_SECONDS, self._waiting[0]
        try:
            for _ in steps:
                if monotonic() >= end:
                    self._waiting.append(steps)
                    break
        finally:
            self._waiting.popleft()
            if self._waiting:
                self._loop.call_soon(self._run_slice)
