"""The target's end of a queue on RDMA: a session, its two rings, and buffers for transfers."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Iterable
from time import monotonic

from rdmapy._base.event_loop import EventLoop
from rdmapy.buffers.cache import BufferCache
from rdmapy.cm.session import QueueSizes, Session
from rdmapy.errors import RegistrationError, VerbsError
from rdmapy.nvme.transport.link import SHORT_SIZE, Data, Fill, Remote, Then
from rdmapy.nvme.wire.completion import Completion
from rdmapy.verbs.enums import Opcode
from rdmapy.verbs.handle import quiet
from rdmapy.verbs.requests import SEND_WITH_INVALIDATE
from rdmapy.verbs.rings import DEFERRED, SIGNAL_EVERY, SILENT
from rdmapy.verbs.work_queue import ALWAYS

_log = logging.getLogger("rdmapy.nvme.target")

# Transfers take turns at this much registered memory, which is locked and so scarce.
_TRANSFER_BYTES = 2 << 20
_ROUNDS_IN_A_TURN = 8
# Waking up costs as much as serving a command, so a link polls this long while its host is busy.
_POLL_SECONDS = 0.002
_SEND, _WRITE, _READ = Opcode.SEND, Opcode.WRITE, Opcode.READ


def queue_sizes(depth: int) -> QueueSizes:
    return QueueSizes(
        max_send_wr=2 * depth + 2 * SIGNAL_EVERY,
        max_recv_wr=depth,
        max_send_sge=1,
        max_inline_data=Completion.SIZE,
    )


class RdmaLink:
    """A `Link`. It takes over `session`, and posts its receives at once.

    What the send ring has no room for waits in the backlog, and the link is stalled meanwhile. So a
    host that reads no completions holds up only itself, and the backlog cannot outgrow the queue.
    """

    def __init__(self, loop: EventLoop, depth: int, capsule_size: int, session: Session) -> None:
        self._loop, self._session, self._tracker = loop, session, session.tracker
        self.address, self.stalled = session.address, False
        self.capsules: Iterable[bytes] = session.receive_ring(capsule_size)
        # The ring holds four times this, which is the short data of three quarters of the queue.
        sends = session.send_ring(max(depth * SHORT_SIZE * 3 // 16, SHORT_SIZE))
        self._post, self.flush = sends.post, sends.flush
        self._backlog: collections.deque[Callable[[], object]] = collections.deque()
        access = session.fabric.read_sink
        self._buffers = BufferCache(session.pd, max_idle_bytes=_TRANSFER_BYTES, access=access)
        session.on_close(self._buffers.close)
        self._transfers: collections.deque[tuple[Remote, Fill | None, Then]] = collections.deque()
        self._borrowed, self._budget = 0, _TRANSFER_BYTES
        self._last_turn = 0.0
        self._can_invalidate: bool | None = None  # until it has been tried
        self._serve: Callable[[], None] | None = None
        self._closing = contextlib.ExitStack()
        self._closing.callback(session.close)

    def start(self, serve: Callable[[], None], on_close: Callable[[], object]) -> None:
        """Call `serve` whenever there may be capsules, and `on_close` once the link has ended."""
        self._serve = serve
        self._closing.callback(on_close)
        self._session.on_end.append(self._on_end)
        try:
            # In use, so that the descriptor stays this link's for as long as it is watched.
            descriptor = self._closing.enter_context(self._tracker.descriptor())
            self._closing.callback(self._loop.unwatch, descriptor)
            self._loop.watch(descriptor, self._turn)
        except BaseException:
            self.close()
            raise
        self.wake()
        if self.ended is not None:
            self._on_end()

    @property
    def ended(self) -> str | None:
        return self._session.ended

    def end(self, reason: str) -> None:
        self.stalled = True
        self._session.end(reason)

    def send(self, data: bytes, invalidate: int | None) -> None:
        options = None if invalidate is None else (SEND_WITH_INVALIDATE, 0, invalidate)
        if options and not self._can_invalidate:
            if self._can_invalidate is None and self._try_invalidating(data, options):
                return
            options = None  # the host then invalidates the key itself
        if self._backlog or not self._post(_SEND, data, None, DEFERRED, options):
            self._postpone(_SEND, data, None, options)

    def _try_invalidating(self, data: bytes, options: tuple[int, ...]) -> bool:
        """Alone, since some providers refuse that although their devices claim it."""
        self.flush()
        try:
            if self._backlog or not self._post(_SEND, data, None, SILENT, options):
                return False
        except VerbsError:
            self._can_invalidate = False
            return False
        self._can_invalidate = True
        return True

    def write(self, data: Data, remote: Remote) -> None:
        if self._backlog or not self._post(_WRITE, data, remote, DEFERRED):
            self._postpone(_WRITE, bytes(data), remote, None)

    def transfer(self, remote: Remote, fill: Fill | None, then: Then) -> None:
        self._transfers.append((remote, fill, then))
        self._start_transfers()

    def wake(self) -> None:
        self.flush()
        self._loop.call_soon(functools.partial(self._turn, readable=False))

    def close(self) -> None:
        """May be repeated."""
        if self._serve is not None:
            self._serve = None  # which refers back to this link, as do the transfers
            self._transfers.clear()
            self._backlog.clear()
            self._closing.close()
            _log.debug("a queue of %s ended: %s", self._session.name, self.ended)

    def _on_end(self) -> None:
        self.stalled = True
        self._loop.call_soon(self.close)

    def _postpone(
        self, opcode: Opcode, data: bytes, remote: Remote | None, options: tuple[int, ...] | None
    ) -> None:
        self._backlog.append(functools.partial(self._post, opcode, data, remote, DEFERRED, options))
        self.stalled = True

    def _turn(self, readable: bool = True) -> None:
        """Serve until the link can wait for an event, or it is the turn of the others."""
        tracker, serve, rounds = self._tracker, self._serve, _ROUNDS_IN_A_TURN
        if serve is None:
            return
        polls = tracker.spins and monotonic() - self._last_turn < _POLL_SECONDS
        try:
            while rounds:
                tracker.collect()
                seen = tracker.notifications
                if tracker.unclaimed or self._backlog or self._transfers:
                    self._catch_up()
                serve()
                self.flush()
                if readable:  # only now, so that no answer waits for these system calls
                    tracker.on_readable()
                    readable = False
                self._last_turn = monotonic()
                if polls:
                    self._poll(seen)
                # What a post or another thread has collected meanwhile raises no event.
                idle = tracker.notifications == seen and not tracker.arm()
                if idle and tracker.notifications == seen:
                    break
                rounds -= 1
            else:
                self.wake()
        except Exception as error:
            self.end(str(error))
            raise

    def _poll(self, seen: int) -> None:
        tracker, has_events = self._tracker, self._loop.has_events
        end = self._last_turn + _POLL_SECONDS
        tracker.collect()
        while tracker.notifications == seen and not has_events() and monotonic() < end:
            tracker.collect()

    def _catch_up(self) -> None:
        session, backlog = self._session, self._backlog
        while backlog and backlog[0]():
            backlog.popleft()
        if not backlog:
            self.stalled = session.ended is not None
        for work in self._tracker:
            buffer, then = work.context
            if not work.status and session.ended is None:
                then(buffer.view)
            self._borrowed -= len(buffer)
            buffer.release()
        self._start_transfers()

    def _start_transfers(self) -> None:
        waiting, queue = self._transfers, self._session.queues.send
        while waiting and self._session.ended is None:
            remote, fill, then = waiting[0]
            length = remote[1]
            if self._borrowed and self._borrowed + length > self._budget:
                return
            self.flush()  # what the ring has deferred has been promised its room in the queue
            if queue.native.outstanding >= queue.native.depth:
                return
            try:
                buffer = quiet(self._buffers.acquire(length))
            except RegistrationError:
                if self._borrowed:
                    self._budget = self._borrowed  # at the locked-memory limit, go with fewer
                    return
                waiting.popleft()
                if length > SHORT_SIZE:
                    self._split_transfer(remote, fill, then)
                else:
                    then(None)
                continue
            waiting.popleft()
            if fill is None or fill(buffer.view):
                opcode = _READ if fill is None else _WRITE
                queue.post(opcode, buffer, remote, None, None, ALWAYS, (buffer, then))
                self._borrowed += length
            else:
                buffer.release()

    def _split_transfer(self, remote: Remote, fill: Fill | None, then: Then) -> None:
        """Move it in two halves, one after the other, through memory that is not locked."""
        address, length, key = remote
        whole, middle = memoryview(bytearray(length)), length // 2

        def move(start: int, stop: int) -> None:
            def fill_half(buffer: memoryview) -> bool:
                buffer[:] = whole[start:stop]
                return True

            def moved(buffer: memoryview | None) -> None:
                if buffer is None:
                    then(None)
                    return
                whole[start:stop] = buffer
                if stop < length:
                    move(stop, length)
                else:
                    then(whole)

            half = address + start, stop - start, key
            self._transfers.appendleft((half, fill and fill_half, moved))

        if fill is None or fill(whole):
            move(0, middle)
