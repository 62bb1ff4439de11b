"""A fresh, revocable key for each transfer."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence

from rdmapy._base.checks import BytesLike, instance, integer
from rdmapy._base.waiting import Exchange, deadline_after, run
from rdmapy.buffers.mapping import FastRegMapping, Grant, Slots
from rdmapy.buffers.placement import Placer, Segment
from rdmapy.errors import PoolExhausted
from rdmapy.verbs.buffer import Buffer, RekeyedRegion
from rdmapy.verbs.enums import Access, Opcode, QPType
from rdmapy.verbs.handle import Handle, Rank, Resource
from rdmapy.verbs.queue_pair import QueuePair
from rdmapy.verbs.registration import access_of, register_range
from rdmapy.verbs.tracker import CLAIMED
from rdmapy.verbs.window import NativeWindow, window_rights
from rdmapy.verbs.work import Work

_LOCAL_WRITE = int(Access.LOCAL_WRITE)
_PEER_WRITES = int(Access.REMOTE_WRITE | Access.REMOTE_ATOMIC)
_BIND = Opcode.BIND
_MOST_SLOTS = 1 << 24  # the rest of a key is its index


@dataclasses.dataclass(frozen=True, kw_only=True)
class FastRegStats:
    """The counters of a `FastRegPool`, at one moment.

    Attributes:
        hits: mappings that registered nothing.
        misses: mappings that registered memory.
        bounces: mappings that went through a copy.
        remote_invalidations: keys that the peer revoked.
        in_use: mappings that are live, or released with work still in flight.
    """

    hits: int
    misses: int
    bounces: int
    remote_invalidations: int
    in_use: int


class FastRegPool(Resource):
    """Opens memory to the peer of `qp`, each time under a new key that dies on release.

    The keys are type 2 memory windows. Once warm, mapping a `Buffer` or bouncing a list registers
    nothing. Closing the queue pair closes the pool and its mappings.

    Args:
        count: how many mappings can be live at once.
        cache_objects: keep a plain object that was mapped in place registered for its next use,
            without remote access. Until `evict`, `clear` or `close` it may then be kept alive and
            unresizable. Otherwise each such mapping registers it.
        max_bytes: the limit for those objects, and again for idle bounce buffers.
        use_windows: if false, or if the device has none, each mapping registers and deregisters.
    """

    def __init__(
        self,
        qp: QueuePair,
        *,
        count: int = 128,
        cache_objects: bool = False,
        max_bytes: int = 64 << 20,
        use_windows: bool = True,
    ) -> None:
        self._qp, self._pd = instance("qp", qp, QueuePair), qp._pd
        self._count = integer("count", count, 1, _MOST_SLOTS)
        if qp.type == QPType.UD:
            raise ValueError("a UD queue pair has no reads or writes, so it has no use for keys")
        device = self._pd._device
        self._uses_windows = bool(use_windows) and device.limits.has_windows
        self._hits = self._misses = self._bounces = 0
        self._slots = Slots(self._count, qp._recv.tracker, device._trackers.collect)
        self._placer = placer = Placer(self._pd, max_bytes, cache_objects, self._uses_windows)
        # The keys are its children. The mappings are not: work on the queue pair may hold them.
        self._handle = Handle(
            "fast registration pool", None, placer.close, (qp._handle,), Rank.WINDOW, self._slots
        )

    @property
    def count(self) -> int:
        """How many mappings can be live at once."""
        return self._count

    @property
    def uses_windows(self) -> bool:
        """Whether the keys are windows. Only those may be invalidated by the peer."""
        return self._uses_windows

    @property
    def stats(self) -> FastRegStats:
        """The counters, as they are now."""
        return FastRegStats(
            hits=self._hits,
            misses=self._misses,
            bounces=self._bounces,
            remote_invalidations=self._slots.remote_invalidations,
            in_use=self._count - len(self._slots.free),
        )

    def map(
        self,
        memory: Segment | Sequence[Segment],
        access: Access,
        *,
        timeout: float | None = 0,
        bind_timeout: float | None = None,
    ) -> FastRegMapping:
        """Open `memory` to the peer as one range, `mapping.remote`. The key works on return.

        Args:
            memory: a `Buffer`, bytes, an array or the like, or a list of them. Parts of one object
                that follow each other are mapped in place; any other list is bounced.
            access: REMOTE_READ, REMOTE_WRITE, REMOTE_ATOMIC or several of them.
            timeout: how long to wait if `count` mappings are live.
            bind_timeout: how long to wait for the key, which is made behind all that is on the
                send queue.

        Raises:
            PoolExhausted: `count` mappings are still live.
            TimedOut: the key was not ready. The memory is let go once the send queue moves on.
            QueueFull: the send queue or its completion queue has no room.
            CompletionError: the queue pair has failed.
        """
        deadline, _ = deadline_after(timeout), deadline_after(bind_timeout)
        return run(self._map(memory, access, deadline, bind_timeout))

    def evict(self, memory: BytesLike) -> None:
        """Let go of the object that `memory` is a part of, as soon as no mapping has it."""
        self._handle.check_open()
        self._placer.objects.evict(memory)

    def clear(self) -> None:
        """Let go of every object and bounce buffer, each as soon as no mapping has it."""
        self._handle.check_open()
        for cache in self._placer.caches:
            cache.clear()

    def _map(
        self,
        memory: Segment | Sequence[Segment],
        access: Access,
        deadline: float,
        bind_timeout: float | None,
    ) -> Exchange[FastRegMapping]:
        """`map` as an exchange."""
        while True:
            try:
                mapping, bind = self._start(memory, access)
                break
            except PoolExhausted:
                if time.monotonic() >= deadline:
                    raise
            yield self._slots, deadline
        try:
            if bind is not None and not bind._claim():
                yield from bind._wait(deadline_after(bind_timeout))
        except BaseException:
            _abandon(mapping, bind)
            raise
        mapping._handle.check_open()
        return mapping

    def _start(
        self, memory: Segment | Sequence[Segment], access: Access
    ) -> tuple[FastRegMapping, Work | None]:
        """`map` without any waiting, and the bind if there is one. `poll` never reports that.

        Until the bind has finished, the key may only go out in a send on the same queue pair, and
        releasing the mapping makes the queue pair fail.
        """
        rights = window_rights(access)
        segments = tuple(memory) if isinstance(memory, (list, tuple)) else (memory,)
        buffers = [segment for segment in segments if isinstance(segment, Buffer)]
        with self._handle:
            window = self._take_slot()
            try:
                if window is None and self._uses_windows:
                    window = NativeWindow(self._pd, self._handle)
                placement = self._placer.place(segments, buffers, bool(rights & _PEER_WRITES))
            except BaseException:
                self._slots.put(window)
                raise
            grant = Grant(self._slots, placement, window)
            try:
                with grant:
                    if window is None:
                        mapping, bind = self._register(grant, rights, buffers), None
                    else:
                        mapping, bind = self._bind(grant, window, rights, buffers)
            except BaseException:
                placement.copy_to = ()
                grant.close()
                raise
        if placement.registered or bind is None:
            self._misses += 1
        else:
            self._hits += 1
        self._bounces += placement.bounced
        return mapping, bind

    def _take_slot(self) -> NativeWindow | None:
        if not self._slots.free:
            self._slots.collect()
        try:
            return self._slots.free.pop()
        except IndexError:
            raise PoolExhausted(
                f"all {self._count} mappings of the pool are live. Release one, wait for one with "
                "`timeout`, or make the pool with a larger `count`."
            ) from None

    def _bind(
        self, grant: Grant, window: NativeWindow, rights: int, buffers: list[Buffer]
    ) -> tuple[FastRegMapping, Work]:
        with window.handle:
            key = window.next_key()
            grant.guard(window.handle, key)
            mapping = self._mapping(grant, rights, buffers)
            request = window.encode_bind(mapping, key, rights, 0)
            bind = self._qp._send.post(_BIND, mapping, None, grant, request, CLAIMED, None)
            window.bound_to(key)
        return mapping, bind

    def _register(self, grant: Grant, rights: int, buffers: list[Buffer]) -> FastRegMapping:
        # A region for the key alone, so that local work cannot hold up its deregistration.
        placement = grant.placement
        flags = rights | _LOCAL_WRITE if rights & _PEER_WRITES else rights
        key = Handle("key", None, grant.on_key_dead, (self._handle,), Rank.WINDOW)
        try:
            with key:
                region = register_range(
                    self._pd, placement.address, placement.length, flags, None, key
                )
                grant.guard(key, region.rkey)
        except BaseException:
            key.close()
            raise
        grant.check_open()
        return self._mapping(grant, rights, buffers)

    def _mapping(self, grant: Grant, rights: int, buffers: list[Buffer]) -> FastRegMapping:
        placement = grant.placement
        access = access_of(rights | placement.region.domain & _LOCAL_WRITE)
        region = RekeyedRegion(placement.region, grant.rkey, access)
        return FastRegMapping(region, grant, placement.address, placement.length, (self, buffers))


def _abandon(mapping: FastRegMapping, bind: Work | None) -> None:
    """Nobody has seen the key, so it can outlast its bind. Revoking it sooner would fail the QP."""
    grant = mapping._handle
    grant.placement.copy_to = ()
    if bind is not None and bind.status is None:
        bind._on_finish = lambda _: grant.close()
    if bind is None or bind.status is not None:
        grant.close()
