"""Long registered buffers, kept for reuse while they are idle."""

from __future__ import annotations

from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.enums import Access
from rdmapy.verbs.handle import Handle, Resource


class BufferCache(Resource):
    """Long buffers by size class, each registered once."""

    def __init__(
        self, pd: ProtectionDomain, *, max_idle_bytes: int = 100 << 20, access: Access = Access.NONE
    ) -> None:
        self._pd, self._access, self._limit = pd, access, max_idle_bytes
        self._idle: list[Buffer] = []
        self._all: list[Buffer] = []
        everything = self._all

        def destroy() -> None:
            while everything:
                everything.pop().close()

        self._handle = Handle("buffer cache", None, destroy, (pd._handle,))

    def acquire(self, size: int) -> Buffer:
        """A buffer of exactly `size` bytes."""
        self._handle.check_open()
        idle, capacity = self._idle, 1 << (size - 1).bit_length()
        memory = next((memory for memory in idle if len(memory) == capacity), None)
        if memory is None:
            memory = self._pd.allocate(capacity, self._access)
            self._all.append(memory)
        else:
            idle.remove(memory)
        return memory._lease("cache buffer", 0, size, lambda: idle.append(memory), self)

    def clear(self) -> None:
        """Deregister every idle buffer."""
        while self._idle:
            memory = self._idle.pop()
            self._all.remove(memory)
            memory.close()
