"""Registrations of the caller's own objects, kept for their next use."""

from __future__ import annotations

from rdmapy._base.checks import BytesLike, byte_view, integer
from rdmapy.buffers.lender import Cache
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.enums import Access
from rdmapy.verbs.registration import LARGEST, check_access, memory_address, register_view
from rdmapy.verbs.shelf import ShelfEntry


class RegistrationCache(Cache):
    """Registers an object at its first use, and keeps it registered.

    An entry keeps its object alive and unresizable until it is evicted. That is why memory that is
    freed and comes back at the same address can never hit. A remote key goes on working until then,
    too.

    Args:
        max_bytes: above this, the entries that have been idle longest are evicted. Busy entries
            count, but are never evicted. 0 turns caching off.
        max_entries: the same, for their number.
    """

    _for_windows = False

    def __init__(
        self, pd: ProtectionDomain, *, max_bytes: int = 1 << 30, max_entries: int = 16384
    ) -> None:
        max_bytes = integer("max_bytes", max_bytes, 0, LARGEST)
        max_entries = integer("max_entries", max_entries, 0, LARGEST)
        super().__init__(pd, "registration cache")
        self._shelf.max_bytes, self._shelf.max_entries = max_bytes, max_entries

    def acquire(self, memory: BytesLike, access: Access = Access.NONE) -> Buffer:
        """A buffer for the bytes of `memory`, without a copy.

        It is a hit if an entry of the same object covers them with exactly this access. A
        memoryview or a NumPy view counts as the object that it is a view of.

        Raises:
            RegistrationError: it cannot be registered, even with every idle entry evicted.
        """
        buffer = self._shelf.find(memory, access, self)
        if buffer is None:
            return self._acquire_slowly(memory, access)
        return buffer

    def evict(self, memory: BytesLike) -> None:
        """Let go of the object that `memory` is, or is a view of.

        Its idle entries are deregistered now, and each busy one when it is released.
        """
        self._handle.check_open()
        self._collect()
        self._evict(self._shelf.find_owner(memory))

    def _evict(self, owner: object) -> None:
        for entry in self._shelf.index.get(id(owner), [])[:]:
            entry.retire()

    def _acquire_slowly(self, memory: BytesLike, access: Access) -> Buffer:
        flags, shelf = check_access(access), self._shelf
        self._handle.check_open()
        owner = self._shelf.find_owner(memory)
        if (buffer := shelf.find(memory, flags, self)) is not None:
            return buffer
        view, extent = byte_view("memory", memory), _extent(owner)
        # An owner that has moved in spite of our export might move back, onto other pages.
        if any(entry.extent != extent for entry in shelf.index.get(id(owner), [])[:1]):
            self._evict(owner)
        readonly = view.readonly

        def file(entry: ShelfEntry) -> None:
            if entry.region.size <= shelf.max_bytes and shelf.max_entries:
                entry.index(owner, flags, readonly, extent)
            else:
                entry.retire()

        buffer = self._lend_new(register_view, (view, flags, self._for_windows), None, file)
        shelf.trim()
        return buffer


class WindowCache(RegistrationCache):
    """For objects that windows are bound to."""

    _for_windows = True


def _extent(owner: object) -> tuple[int, int] | None:
    """Where all of `owner` lies, if it says."""
    try:
        with memoryview(owner) as whole:  # type: ignore[arg-type]
            return memory_address(whole), whole.nbytes
    except (TypeError, ValueError, BufferError):
        return None
