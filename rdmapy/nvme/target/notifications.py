"""A controller's log of what other hosts have done to its host's reservations."""

from __future__ import annotations

import collections
from collections.abc import Callable

from rdmapy.nvme.wire.reservations import ReservationNotice, ReservationNotification

_MOST = 256


class Notifications:
    """`masks` has, by namespace id, the bits of the notices that its host does not want."""

    def __init__(self, announce: Callable[[], None]) -> None:
        self.masks: dict[int, int] = {}
        self._announce = announce
        self._count = 0
        self._waiting: collections.deque[tuple[int, int, ReservationNotice]] = collections.deque()

    def add(self, nsid: int, notice: ReservationNotice) -> None:
        if self.masks.get(nsid, 0) >> notice & 1:
            return
        self._count += 1
        if len(self._waiting) < _MOST:
            self._waiting.append((self._count, nsid, notice))
        else:  # the gap in the counts tells the host of the loss
            self._waiting[-1] = self._count, *self._waiting[-1][1:]
        self._announce()

    def oldest(self) -> ReservationNotification:
        if not self._waiting:
            return ReservationNotification()
        count, nsid, notice = self._waiting[0]
        remaining = len(self._waiting) - 1
        return ReservationNotification(count=count, type=notice, remaining=remaining, nsid=nsid)

    def drop_oldest(self) -> None:
        if self._waiting:
            self._waiting.popleft()
