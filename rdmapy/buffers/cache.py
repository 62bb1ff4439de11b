"""Long registered buffers, kept for reuse while they are idle."""

from __future__ import annotations

import mmap

from rdmapy._base.checks import integer
from rdmapy.buffers.lender import Cache
from rdmapy.errors import RegistrationError
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.enums import Access
from rdmapy.verbs.registration import LARGEST, allocate_region, check_access
from rdmapy.verbs.shelf import ShelfEntry


class BufferCache(Cache):
    """Buffers of any length, registered once and reused by size class.

    A class is at least a page, and at most a quarter larger than the length asked for.

    Args:
        max_idle_bytes: above this, the buffers that have been idle longest are freed.
        access: for every buffer. A remote key goes on working while its buffer is idle or reused.
    """

    def __init__(
        self, pd: ProtectionDomain, *, max_idle_bytes: int = 100 << 20, access: Access = Access.NONE
    ) -> None:
        max_idle_bytes = integer("max_idle_bytes", max_idle_bytes, 0, LARGEST)
        self._flags = check_access(access)
        super().__init__(pd, "buffer cache")
        self._shelf.max_idle_bytes = max_idle_bytes
        self._shelf.smallest = mmap.PAGESIZE

    def acquire(self, size: int) -> Buffer:
        """A buffer of exactly `size` bytes. It may still hold what its last user left in it.

        Raises:
            RegistrationError: there is no room for it, even with every idle buffer freed.
        """
        buffer = self._shelf.take(size, self)
        if buffer is None:
            return self._acquire_slowly(size)
        return buffer

    def _acquire_slowly(self, size: int) -> Buffer:
        size, shelf = integer("size", size, 1, LARGEST), self._shelf
        self._handle.check_open()
        if shelf.busy:
            self._collect()
        if (buffer := shelf.take(size, self)) is not None:
            return buffer
        capacity = shelf.round_up(size)

        def file(entry: ShelfEntry) -> None:
            if entry.region.size != capacity or capacity > shelf.max_idle_bytes:
                entry.retire()

        try:
            return self._lend_new(allocate_region, (capacity, self._flags), size, file)
        except RegistrationError:
            if size == capacity:
                raise
        # The rounding may be all that went over the limit.
        return self._lend_new(allocate_region, (size, self._flags), size, file)
