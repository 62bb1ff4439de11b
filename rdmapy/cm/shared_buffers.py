"""The buffers that the connections of one protection domain share."""

from __future__ import annotations

from rdmapy.buffers.cache import BufferCache
from rdmapy.buffers.pool import BufferPool
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.handle import Handle

SEND_SIZE = 1024
_SENDS_IN_A_POOL = 4
_MAX_IDLE_BYTES = 16 << 20

_by_domain: dict[Handle, SharedBuffers] = {}


class SharedBuffers:
    """Pools by size, which grow a pool at a time, and a cache for long messages."""

    def __init__(self, pd: ProtectionDomain) -> None:
        self._pd = pd
        self._pools: dict[int, list[BufferPool]] = {}
        self._cache = BufferCache(pd, max_idle_bytes=_MAX_IDLE_BYTES)
        self._cache._closes_quietly = True
        self._users = 1

    @classmethod
    def join(cls, pd: ProtectionDomain) -> SharedBuffers:
        """Those of `pd`. They are closed when the last user leaves."""
        shared = _by_domain.get(pd._handle)
        if shared is not None and shared._users:
            shared._users += 1
            return shared
        _by_domain[pd._handle] = shared = cls(pd)
        return shared

    def leave(self) -> None:
        self._users -= 1
        if self._users:
            return
        if _by_domain.get(self._pd._handle) is self:
            del _by_domain[self._pd._handle]
        self._cache.close()
        for pools in self._pools.values():
            for pool in pools:
                pool.close()

    def slot(self, size: int, grow_by: int) -> Buffer:
        """A buffer of `size` bytes. If every pool is empty, one of `grow_by` slots is added."""
        pools = self._pools.setdefault(size, [])
        for place, pool in enumerate(pools):
            # Not `acquire`: on an empty pool, that polls every completion queue of the device.
            if pool._shelf.idle and (lent := pool._shelf.take(size, pool)) is not None:
                if place:
                    pools[:] = pools[place:] + pools[:place]  # the next search starts here
                return lent
        pool = BufferPool(self._pd, size=size, count=grow_by)
        pool._closes_quietly = True
        buffer = pool.acquire()
        pools.insert(0, pool)
        return buffer

    def scratch(self, size: int) -> Buffer:
        """A buffer of at least `size` bytes."""
        if size <= SEND_SIZE:
            return self.slot(SEND_SIZE, _SENDS_IN_A_POOL)
        return self._cache.acquire(size)
