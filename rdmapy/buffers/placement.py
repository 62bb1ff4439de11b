"""Turning a list of segments into the one contiguous range that a key can cover."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from typing import TypeAlias

from rdmapy._checks import BytesLike, byte_view
from rdmapy.buffers.cache import BufferCache
from rdmapy.buffers.registration_cache import RegistrationCache
from rdmapy.errors import RegistrationError
from rdmapy.verbs.buffer import Buffer, Region
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.enums import Access
from rdmapy.verbs.handle import Handle
from rdmapy.verbs.registration import memory_address

Segment: TypeAlias = Buffer | BytesLike

_MW_BIND = int(Access.MW_BIND)
_MAX_ENTRIES = 1024


class Placement:
    """Where the segments can be reached, and what to do when that is over."""

    __slots__ = ("address", "bounced", "copy_to", "handles", "lease", "length", "region")

    def __init__(
        self, region: Region, address: int, length: int, handles: tuple[Handle, ...]
    ) -> None:
        self.region, self.address, self.length, self.handles = region, address, length, handles
        self.lease: Buffer | None = None
        self.bounced = False
        self.copy_to: Sequence[memoryview] = ()

    def end(self) -> None:
        """The peer must have lost its access."""
        if self.copy_to and (bounce := self.region.memory) is not None:
            start = 0
            for view in self.copy_to:
                view[:] = bounce[start : start + len(view)]
                start += len(view)
        self.copy_to = ()
        if self.lease is not None:
            self.lease.close()
            self.lease = None


class Placer:
    """Finds registered memory for segments: their own if possible, or else a bounce buffer."""

    def __init__(self, pd: ProtectionDomain, max_bytes: int, for_windows: bool) -> None:
        self._domain, self._for_windows = pd._number, for_windows
        self.in_place = RegistrationCache(pd, max_bytes=max_bytes, max_entries=_MAX_ENTRIES)
        self.in_place._for_windows = for_windows
        access = Access.MW_BIND if for_windows else Access.NONE
        self.bounces = BufferCache(pd, max_idle_bytes=max_bytes, access=access)
        self.in_place._closes_quietly = self.bounces._closes_quietly = True
        self._watched: set[Handle] = set()

    def close(self) -> None:
        self.in_place.close()
        self.bounces.close()

    def place(
        self, segments: Sequence[Segment], buffers: list[Buffer], peer_writes: bool
    ) -> Placement:
        """`buffers` are those of the segments that are registered already."""
        handles = tuple(dict.fromkeys([buffer._handle for buffer in buffers])) if buffers else ()
        for buffer in buffers:
            buffer._handle.check_open()
            if peer_writes and not buffer._region.domain & 1:
                raise ValueError("memory is read-only, but has to be written to")
        if buffers and len(buffers) == len(segments) and (length := self._run_length(buffers)):
            return Placement(buffers[0]._region, buffers[0]._address, length, handles)
        views: list[memoryview] = []
        try:
            for segment in segments:
                view = self._view_of(segment, peer_writes)
                if view:
                    views.append(view)
            if not views:
                raise ValueError("memory is empty, and a mapping needs at least one byte")
            lease = self._register(views)
            bounced = lease is None
            if lease is None:
                lease = self._copy(views)
        except BaseException:
            for view in views:
                view.release()  # or the traceback would keep its object from being resized
            raise
        placement = Placement(
            lease._region, lease._address, lease._length, (*handles, lease._handle)
        )
        placement.lease, placement.bounced = lease, bounced
        if bounced and peer_writes:
            placement.copy_to = views
        elif not bounced:
            for buffer in buffers:
                self._evict_with(buffer._region)
        return placement

    def _run_length(self, buffers: list[Buffer]) -> int:
        """The total length, if they follow each other in a region that is usable as it is."""
        region, start = buffers[0]._region, buffers[0]._address
        usable = int(region.access) & _MW_BIND if self._for_windows else region.memory is not None
        if not usable or region.domain >> 1 != self._domain:
            return 0
        end = start
        for buffer in buffers:
            if buffer._length and (buffer._region is not region or buffer._address != end):
                return 0
            end += buffer._length
        return end - start

    @staticmethod
    def _view_of(segment: Segment, writable: bool) -> memoryview:
        if not isinstance(segment, Buffer):
            return byte_view("memory", segment, writable=writable)
        if segment._region.memory is None:
            raise ValueError(
                "a bare address or a dma-buf can be mapped only in one piece, with Access.MW_BIND, "
                "and on a device that has memory windows"
            )
        return segment.view

    def _register(self, views: list[memoryview]) -> Buffer | None:
        merged = views[0] if len(views) == 1 else self._merge(views)
        if merged is None:
            return None
        try:
            return self.in_place.acquire(merged)
        except RegistrationError as error:
            if error.errno == errno.EFAULT:  # such as read-only pages, which no window can have
                return None
            raise
        finally:
            merged = None

    def _merge(self, views: list[memoryview]) -> memoryview | None:
        """One view for all, if they are parts of one object that follow each other."""
        owner_of = self.in_place._owner_of
        owner = owner_of(views[0])
        if any(owner_of(view) is not owner for view in views[1:]):
            return None
        start = end = memory_address(views[0])
        for view in views:
            if memory_address(view) != end:
                return None
            end += len(view)
        try:
            whole = byte_view("memory", owner)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            return None
        base, readonly = memory_address(whole), any(view.readonly for view in views)
        if start < base or end > base + len(whole) or whole.readonly > readonly:
            return None
        merged = whole[start - base : end - base]
        return merged.toreadonly() if readonly else merged

    def _copy(self, views: list[memoryview]) -> Buffer:
        # Also when the peer will only write: what it leaves out must come back as it was, and not
        # as whatever the bounce buffer held before.
        lease = self.bounces.acquire(sum(map(len, views)))
        bounce, start = lease.view, 0
        for view in views:
            bounce[start : start + len(view)] = view
            start += len(view)
        return lease

    def _evict_with(self, region: Region) -> None:
        """A second registration of a buffer's memory must not outlive the first."""
        handle, memory, cache, watched = region.handle, region.memory, self.in_place, self._watched
        if handle in watched or memory is None:
            return
        owner = cache._owner_of(memory)

        def evict() -> None:
            watched.discard(handle)
            cache._evict(owner)

        watched.add(handle)
        Handle("second registration", None, evict, (handle, cache._handle))
