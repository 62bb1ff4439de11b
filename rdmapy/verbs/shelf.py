"""Registered memory that is lent out and comes back. The pools and caches are built on this."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rdmapy._base.waiting import Signal
from rdmapy._native.bases import Entry, ShelfBase
from rdmapy.verbs.buffer import Buffer, Region, pack_native

if TYPE_CHECKING:
    _Base = ShelfBase[Buffer]
    ShelfEntry = Entry[Buffer]
else:
    _Base, ShelfEntry = ShelfBase, Entry


class Shelf(_Base, Signal):
    """Entries, their counters and their limits. Notified when a lease is released or ends.

    A lease ends once its buffer is released and its work has finished. Each method of the base
    class is atomic.
    """

    def __init__(self, lease_name: str) -> None:
        self.lease_name = lease_name

    def add(self, region: Region, address: int, size: int) -> ShelfEntry:
        """A new entry. The caller has a lease on it, and ends that by calling the entry."""
        packed = pack_native(address, size, region.lkey, region.domain)
        return self._add(region, (region.handle,), packed)

    def retire_all(self) -> None:
        for entry in self.entries.copy():
            entry.retire()
