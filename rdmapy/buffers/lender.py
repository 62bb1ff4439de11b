"""What the pool and the caches have in common: registered memory, lent out as buffers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from rdmapy._base.checks import instance
from rdmapy._base.core import core_of
from rdmapy.verbs import idle_memory
from rdmapy.verbs.buffer import Buffer, Region
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.handle import Handle, Resource
from rdmapy.verbs.shelf import Shelf, ShelfEntry, entry_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheStats:
    """The counters of a cache, at one moment.

    Attributes:
        hits: acquires that registered nothing.
        misses: acquires that registered memory.
        evictions: entries that were deregistered, for whatever reason.
        entries: entries that are registered now, idle or busy.
        idle_bytes: the size of the entries that nobody uses.
        busy_bytes: the size of those that are acquired, or released with work still in flight.
    """

    hits: int
    misses: int
    evictions: int
    entries: int
    idle_bytes: int
    busy_bytes: int


class Lender(Resource):
    """Its regions are children of its handle, and their leases are theirs."""

    def __init__(self, pd: ProtectionDomain, name: str) -> None:
        self._pd = instance("pd", pd, ProtectionDomain)
        self._collect = core_of(pd).device.trackers.collect
        self._core = self._shelf = shelf = Shelf(f"buffer of the {name}")

        def destroy() -> None:
            idle_memory.caches.pop(shelf, None)
            shelf.retire_all()

        self._handle = Handle(name, destroy, (core_of(pd).handle,), signal=shelf)

    def close(self) -> None:
        """Deregister everything, and close the buffers that are still out.

        Memory with work in flight stays registered until that has finished.
        """
        self._handle.close()
        if self._handle.children and not self._handle.inherited:
            self._collect()


class Cache(Lender):
    def __init__(self, pd: ProtectionDomain, name: str) -> None:
        super().__init__(pd, name)
        self._misses = 0
        idle_memory.caches[self._shelf] = None

    @property
    def stats(self) -> CacheStats:
        """The counters, as they are now."""
        shelf = self._shelf
        return CacheStats(
            hits=shelf.hits,
            misses=self._misses,
            evictions=shelf.evictions,
            entries=shelf.idle + shelf.busy,
            idle_bytes=shelf.idle_bytes,
            busy_bytes=shelf.busy_bytes,
        )

    def clear(self) -> None:
        """Deregister every idle entry now, and each busy one when it is released."""
        self._handle.check_open()
        self._collect()
        self._shelf.retire_all()

    def _lend_new(
        self,
        fill_in: Callable[..., None],
        arguments: tuple[object, ...],
        length: int | None,
        file: Callable[[ShelfEntry], object],
    ) -> Buffer:
        """A lease on a new region, by default all of it. `file` indexes or retires its entry."""
        region = Region(self._handle)
        try:
            fill_in(region, core_of(self._pd), *arguments)
            self._misses += 1
            whole = Buffer(region, region.handle, region.address, region.size, None, True)
            lease = self._shelf.add(whole, length or region.size, self)
            if lease is None:
                raise self._handle.closed_error()
            file(entry_of(lease))
        except BaseException:
            region.handle.close()
            self._shelf.retire_all(region)
            raise
        return lease
