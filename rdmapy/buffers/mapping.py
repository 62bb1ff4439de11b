"""Memory that is open to a peer under a key of its own, until it is released."""

from __future__ import annotations

from collections.abc import Callable

from rdmapy._base.checks import instance
from rdmapy._base.waiting import Signal
from rdmapy.buffers.placement import Placement
from rdmapy.errors import ProtocolError
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.handle import Handle
from rdmapy.verbs.tracker import Tracker
from rdmapy.verbs.window import NativeWindow
from rdmapy.verbs.work import Work


class Slots(Signal):
    """What a pool shares with its mappings. A free slot has an unbound window, or none yet."""

    def __init__(self, count: int, receives: Tracker, collect: Callable[[], None]) -> None:
        super().__init__()
        self.free: list[NativeWindow | None] = [None] * count
        self.receives, self.collect = receives, collect
        self.remote_invalidations = 0

    def put(self, window: NativeWindow | None) -> None:
        self.free.append(window)
        if self.sleepers:
            self.notify()


class Grant(Handle):
    """The handle of a mapping. Closing it revokes the key at once, even with work in flight.

    A live key counts as a user, so the memory is neither copied back nor reused before the key is
    dead, whichever thread kills it.
    """

    __slots__ = ("_key", "_key_lives", "_slots", "_window", "invalidated", "placement", "rkey")

    def __init__(self, slots: Slots, placement: Placement, window: NativeWindow | None) -> None:
        """Takes over the slot and the placement, even if it raises."""
        self._slots, self.placement, self._window = slots, placement, window
        self._key: Handle | None = None
        self._key_lives = self.invalidated = False
        self.rkey = -1
        super().__init__("mapping", None, self._end, tuple(placement.handles))

    def guard(self, key: Handle, rkey: int) -> None:
        """Closing `key` revokes `rkey`, and has to end in a call of `on_key_dead`."""
        self.users += 1
        self._key, self._key_lives, self.rkey = key, True, rkey
        if self._window is not None:
            self._window.on_closed = self.on_key_dead
            self._slots.receives.on_invalidated[rkey] = self._on_invalidated

    def _on_invalidated(self) -> None:
        self.invalidated = True
        self._slots.remote_invalidations += 1

    def on_key_dead(self) -> None:
        self._window = None
        self._forget_key()
        self.close()

    def _forget_key(self) -> None:
        lived, self._key_lives, self._key = self._key_lives, False, None
        if lived:
            self._slots.receives.on_invalidated.pop(self.rkey, None)
            self.users -= 1

    def look_for_invalidation(self) -> bool:
        if self._key_lives and self._window and not self.invalidated and not self.inherited:
            self._slots.receives.collect()
        return self.invalidated

    def close(self) -> None:
        self.closed = True
        if self.inherited:
            return
        key, self._key = self._key, None
        if key is not None:
            try:
                self.look_for_invalidation()
            finally:
                self._revoke(key)
        super().close()
        if key is not None and self.users:
            self._slots.collect()

    def _revoke(self, key: Handle) -> None:
        if self.invalidated and (window := self._window) is not None:
            window.on_closed = None
            self._forget_key()
        else:
            # Never a local invalidation: the peer's may be under way, and a second one crashes
            # Soft-RoCE. It would also have to wait behind everything on the send queue.
            key.close()

    def _end(self) -> None:
        try:
            self.placement.end()
        finally:
            self._slots.put(self._window)


class FastRegMapping(Buffer):
    """What `FastRegPool.map` gives: a buffer whose `rkey` opens these bytes and no others.

    Releasing it revokes the key, and then copies bounced data back if the peer could write.
    """

    __slots__ = ()
    _handle: Grant

    @property
    def bounced(self) -> bool:
        """Whether the peer reaches a copy of the segments, rather than the segments themselves."""
        return self._handle.placement.bounced

    @property
    def invalidated(self) -> bool:
        """Whether a message from the peer has revoked the key. It still has to be released."""
        return self._handle.look_for_invalidation()

    def check_invalidation(self, receive: Work) -> bool:
        """Whether `receive`, the peer's reply about this mapping, revoked its key.

        Raises:
            ProtocolError: it revoked some other key.
        """
        key, expected = instance("receive", receive, Work).invalidated_rkey, self._handle.rkey
        if key is not None and key != expected:
            raise ProtocolError(
                f"the peer's reply invalidated key {key:#x}, but the mapping has key {expected:#x}"
            )
        return key is not None
