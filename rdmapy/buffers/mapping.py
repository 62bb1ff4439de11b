"""Memory that is open to a peer under a key of its own, until it is released."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from rdmapy._base.checks import instance
from rdmapy._base.core import core_of
from rdmapy._base.waiting import Signal
from rdmapy.buffers.placement import Placement
from rdmapy.errors import ProtocolError
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.handle import Handle, insist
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


class Grant(Handle):
    """The handle of a mapping. Closing it revokes the key at once, even with work in flight.

    A live key counts as a user, so the memory is neither copied back nor reused before the key is
    dead, whichever thread kills it.
    """

    __slots__ = (
        "_abandoned", "_has_slot", "_key", "_key_lives", "_slots", "binds", "invalidated",
        "placement", "rkey", "window",
    )  # fmt: skip

    def __init__(self, slots: Slots, placement: Placement) -> None:
        """It comes before all that it holds, so that closing it undoes any part of a mapping."""
        Handle.__init__(self, "mapping", self._end, None)
        self._slots, self.placement = slots, placement
        self.window: NativeWindow | None = None
        self.binds: list[Work] = []
        self._key: Handle | None = None
        self._has_slot = self._key_lives = self._abandoned = self.invalidated = False
        self.rkey = -1

    def take_slot(self) -> bool:
        free = self._slots.free
        if free:  # no call from here on, so neither a thread nor a signal comes between
            self.window, self._has_slot = free[-1], True
            del free[-1]
        return self._has_slot

    def guard(self, key: Handle, rkey: int) -> None:
        """Closing `key` revokes `rkey`, and has to end in a call of `on_key_dead`."""
        self.users += 1
        self._key, self._key_lives, self.rkey = key, True, rkey
        if self.window is not None:
            self.window.on_closed = self.on_key_dead
            self._slots.receives.on_invalidated[rkey] = self._on_invalidated

    def _on_invalidated(self) -> None:
        self._slots.remote_invalidations += not self.invalidated
        self.invalidated = True

    def on_key_dead(self) -> None:
        self.window = None
        self._forget_key()
        self.close()

    def _forget_key(self) -> None:
        self._slots.receives.on_invalidated.pop(self.rkey, None)
        self.users -= self._key_lives
        self._key_lives, self._key = False, None

    def look_for_invalidation(self) -> bool:
        if self._key_lives and self.window and not self.invalidated and not self.inherited:
            self._slots.receives.collect()
        return self.invalidated

    def close(self) -> None:
        self.closed = True
        if self.inherited:
            return
        # Closing its memory closes it too, which must not cut short the wait of `abandon`.
        waits = self._abandoned and self.binds and self.binds[0].status is None
        if (key := self._key) is not None and not waits:
            insist(self._revoke, key)
        Handle.close(self)
        if key is not None and self.users:
            self._slots.collect()

    def abandon(self) -> None:
        """Nobody has seen the key, so it can outlast its bind. Revoking it would fail the QP."""
        self.placement.copy_to, self._abandoned = (), True
        for bind in self.binds:
            if core_of(bind).call_when_finished(bind, lambda _: self.close()):
                return
        self.close()

    def _revoke(self, key: Handle) -> None:
        self.look_for_invalidation()
        if self._key is None:  # by another thread
            return
        if self.invalidated and (window := self.window) is not None:
            window.on_closed = None
            self._forget_key()
        else:
            # Never a local invalidation: the peer's may be under way, and a second one crashes
            # Soft-RoCE. It would also have to wait behind everything on the send queue.
            key.close()

    def _end(self) -> None:
        self.placement.end()
        self.binds.clear()
        window = self.window if self.window and self.window.address else None
        if self.window is not None and window is None:
            self.window.handle.close()
        if self._has_slot:
            self._has_slot = False
            self._slots.free += [window]
            self._slots.notify()


class FastRegMapping(Buffer):
    """What `FastRegPool.map` gives: a buffer whose `rkey` opens these bytes and no others.

    Releasing it revokes the key, and then copies bounced data back if the peer could write.
    """

    __slots__ = ()
    _handle: Grant

    def _dropped(self, warn: Callable[..., None] = warnings.warn) -> None:
        if any(bind.status is None for bind in self._handle.binds):  # `map` was interrupted
            self._handle.abandon()
        else:
            super()._dropped(warn)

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
