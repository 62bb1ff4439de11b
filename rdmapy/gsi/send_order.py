"""Puts the completions of many queue pairs back into the order of posting. No I/O."""

from __future__ import annotations

import collections
from typing import Any

from rdmapy.errors import QueueFull
from rdmapy.gsi.records import Partition, SendCompletion
from rdmapy.verbs.enums import CompletionStatus
from rdmapy.verbs.work import Work


class Entry:
    """One send.

    Attributes:
        posted: has its work if, and only if, the device took it.
        completed: it and every earlier one have a status.
    """

    __slots__ = ("completed", "context", "partition", "posted", "reported", "status")

    def __init__(self, partition: Partition, context: Any, reported: bool) -> None:
        self.partition = partition
        self.context = context
        self.reported = reported
        self.status: CompletionStatus | None = None
        self.posted: list[Work] = []
        self.completed = False


class SendOrder:
    """A send has its place until it has completed and, if it is reported, has been read.

    Attributes:
        unread: the completions that are due. A reader swaps it for an empty list.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.added = 0
        self.waiting: collections.deque[Entry] = collections.deque()
        self.unread: list[SendCompletion] = []

    @property
    def full(self) -> bool:
        return len(self.waiting) + len(self.unread) >= self.capacity

    def add(self, entry: Entry) -> None:
        if (self.waiting or self.unread) and self.full:
            raise QueueFull(
                f"cannot send: all {self.capacity} places of the send ring are taken, "
                f"{len(self.waiting)} by sends in flight and {len(self.unread)} by completions "
                "that have not been read. Call poll_sends or wait_sends, or raise send_depth."
            )
        self.added += 1
        self.waiting.append(entry)

    def withdraw(self, entry: Entry) -> None:
        """Undo `add`, for a send that the device did not take."""
        self.added -= 1
        self.waiting.remove(entry)

    def finish(self, entry: Entry, status: CompletionStatus) -> None:
        entry.status = status
        waiting = self.waiting
        while waiting and (oldest_status := waiting[0].status) is not None:
            oldest, reports = waiting[0], []
            if oldest.reported:
                reports.append(
                    SendCompletion(
                        context=oldest.context,
                        status=oldest_status,
                        pkey=oldest.partition.pkey,
                        pkey_index=oldest.partition.pkey_index,
                    )
                )
            # With no call among them, these three cannot be parted by an interrupt.
            oldest.completed = True
            self.unread += reports
            del waiting[0]
