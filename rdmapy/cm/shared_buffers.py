"""The registered memory that the connections of one protection domain share."""

from __future__ import annotations

from rdmapy.buffers.cache import BufferCache
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.enums import Access
from rdmapy.verbs.handle import Handle, handle_of, quiet

_MAX_IDLE_BYTES = 16 << 20

_by_domain: dict[Handle, SharedBuffers] = {}


class SharedBuffers:
    """Their rings and long messages come from one cache, which closes when the last user leaves.

    Attributes:
        owns_domain: the library made the domain, so that closes then too.
    """

    def __init__(self, pd: ProtectionDomain) -> None:
        self._pd = pd
        self._cache = quiet(BufferCache(pd, max_idle_bytes=_MAX_IDLE_BYTES))
        self._sinks: BufferCache | None = None
        self.users: dict[Handle, None] = {}
        self.owns_domain = False

    def acquire(self, size: int) -> Buffer:
        return quiet(self._cache.acquire(size))

    def acquire_sink(self, size: int, access: Access) -> Buffer:
        """For a read. Where that takes remote access, it must not share memory with the rings."""
        if not access:
            return self.acquire(size)
        if self._sinks is None:
            made = quiet(BufferCache(self._pd, max_idle_bytes=_MAX_IDLE_BYTES, access=access))
            self._sinks = self._sinks or made  # another thread may be first
        return quiet(self._sinks.acquire(size))

    def close(self) -> None:
        self._cache.close()
        if self._sinks is not None:
            self._sinks.close()
        if self.owns_domain:
            device = self._pd.device
            self._pd.close()
            # The program may have made more on that device; then it closes when that is dropped.
            if all(child.closed for child in handle_of(device).children.copy()):
                device.close()


def join(pd: ProtectionDomain, user: Handle) -> SharedBuffers:
    domain = handle_of(pd)
    while True:
        shared = _by_domain.get(domain)
        if shared is not None and shared.users:  # no call before the entry: see verbs/handle.py
            shared.users[user] = None
            return shared
        made = SharedBuffers(pd)
        made.users[user] = None
        if domain in _by_domain and _by_domain[domain] is shared:  # its last user is closing it
            _by_domain[domain] = made
        if _by_domain.setdefault(domain, made) is made:
            return made


def leave(pd: ProtectionDomain, user: Handle) -> None:
    """May be repeated, and need not follow a `join`."""
    domain = handle_of(pd)
    if (shared := _by_domain.get(domain)) is not None:
        shared.users.pop(user, None)
        if not shared.users:
            shared.close()
            if _by_domain.get(domain) is shared:
                del _by_domain[domain]
