"""The inside of a completion queue: which work is in flight, and which has finished.

It is apart from the public `CompletionQueue` so that work, queue pairs and handles can hold it
without keeping that alive.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

from rdmapy._base.waiting import LONGEST_SLEEP, Signal, per_thread
from rdmapy._native import Pointer, ffi, lib, objects

_SPIN_NANOSECONDS = 30_000

objects.introduce(per_thread=per_thread, longest_sleep=LONGEST_SLEEP)


class Tracker(objects.TrackerBase, Signal):
    """Notified whenever work has finished.

    Attributes:
        users: the tokens of the queue pairs and shared queues that have to hear if it fails.
        on_invalidated: by key, what to do when a message revokes it. That may be called twice.
    """

    fd: int

    def __init__(self, capacity: int) -> None:
        self.native = ffi.cast("struct rp_cq *", self._address())
        self.capacity = capacity
        self.users: set[int] = set()
        self.on_invalidated: dict[int, Callable[[], None]] = {}

    def follow(self, cq: Pointer, channel_fd: int) -> None:
        self.fd = channel_fd
        # On one CPU, spinning only keeps the peer or a software device from running.
        self.spins = len(os.sched_getaffinity(0)) > 1
        spin = _SPIN_NANOSECONDS if self.spins else 0
        if not lib.rp_cq_init(self.native, cq, self.capacity, spin):
            raise MemoryError(f"no memory to track {self.capacity} requests")

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        with self.handle:
            yield self.fd

    def arm(self) -> bool:
        return bool(lib.rp_cq_arm(self.native))

    def on_readable(self) -> None:
        lib.rp_cq_take_event(self.native)
        # That was the channel's one event, which the other sleepers may have been due.
        if len(self.sleepers) > 1 and self.arm():
            self.collect()


class Trackers(set[Tracker]):
    """Those of one device."""

    def collect(self) -> None:
        for tracker in self.copy():
            if tracker.native.reserved:
                tracker.collect()
