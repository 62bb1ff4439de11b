"""The inside of a completion queue: which work is in flight, and which has finished.

It is apart from the public `CompletionQueue` so that work, queue pairs and handles can hold it
without keeping that alive.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rdmapy._base.waiting import Signal
from rdmapy._native import Pointer, ffi, lib
from rdmapy._native.bases import TrackerBase
from rdmapy.verbs.handle import Handle, handles_in

if TYPE_CHECKING:
    from rdmapy.verbs.work import Work

# Whether `poll` reports a piece of work.
CLAIMED, IF_FAILED, ALWAYS = 0, 1, 2

_SPIN_NANOSECONDS = 30_000


class Tracker(TrackerBase, Signal):
    """Notified whenever work has finished."""

    handle: Handle

    def __init__(self, cq: Pointer, capacity: int, channel_fd: int) -> None:
        self.native = ffi.cast("struct rp_cq *", self._address())
        # On one CPU, spinning only keeps the peer or a software device from running.
        spin = _SPIN_NANOSECONDS if len(os.sched_getaffinity(0)) > 1 else 0
        if not lib.rp_cq_init(self.native, cq, capacity, spin):
            raise MemoryError(f"no memory to track {capacity} requests")
        self._fd = channel_fd
        self.capacity = capacity
        self.on_invalidated: dict[int, Callable[[], None]] = {}

    def _follow_up(self) -> None:
        """Called after collecting, if someone sleeps or some work needs more than its status."""
        eventful = self._eventful
        try:
            while eventful:
                try:
                    work: Work = eventful.pop(0)
                except IndexError:  # another thread took it
                    break
                try:
                    self._react(work)
                finally:
                    for handle in handles_in(work._hold):
                        handle.settle()
        finally:
            for sleeper in self.sleepers[:]:
                sleeper.wake()

    def _react(self, work: Work) -> None:
        if work._packed_details is not None:
            if work.status:
                work._queue.health.record(work, work.status)
            elif revoke := self.on_invalidated.get(work.invalidated_rkey or -1):
                revoke()
        if work._on_finish is not None:
            work._on_finish(work)

    def sleep(self, wake_fd: int, milliseconds: int) -> None:
        with self.handle:
            lib.rp_cq_sleep(self.native, wake_fd, milliseconds)
            self._hand_over()

    def _hand_over(self) -> None:
        """After taking the channel's one event, which the other sleepers may have been due."""
        if len(self.sleepers) > 1 and self.arm():
            self.collect()

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        with self.handle:
            yield self._fd

    def arm(self) -> bool:
        return bool(lib.rp_cq_arm(self.native))

    def on_readable(self) -> None:
        lib.rp_cq_take_event(self.native)
        self._hand_over()


class Trackers(set[Tracker]):
    """Those of one device."""

    def collect(self) -> None:
        for tracker in self.copy():
            if tracker.native.reserved:
                tracker.collect()
