"""Messages, reads, writes and atomics on a reliable connection."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from rdmapy._base.checks import BytesLike, byte_view, instance, integer
from rdmapy._base.waiting import Exchange, deadline_after, run
from rdmapy.cm.session import QueueSizes, Session
from rdmapy.cm.shared_buffers import SharedBuffers
from rdmapy.errors import QueueFull, TimedOut
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.completion_queue import CompletionQueue
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.enums import Opcode
from rdmapy.verbs.failures import describe
from rdmapy.verbs.handle import Resource
from rdmapy.verbs.posting import PLAIN_SEND
from rdmapy.verbs.queue_pair import QueuePair
from rdmapy.verbs.remote import RemoteBuffer
from rdmapy.verbs.tracker import CLAIMED
from rdmapy.verbs.work import Work

DEFAULT_RECV_SIZE = 2048
DEFAULT_RECV_DEPTH = 16
_SEND_DEPTH = 64
# Up to here a copy costs less than a registration.
_LONGEST_COPY = 64 << 10


@dataclasses.dataclass(frozen=True)
class Receives:
    """What a connection posts before it connects or accepts."""

    size: int
    depth: int

    def __post_init__(self) -> None:
        integer("recv_size", self.size, 1, 1 << 31)
        integer("recv_depth", self.depth, 1, 1 << 20)

    @property
    def queue_sizes(self) -> QueueSizes:
        return QueueSizes(max_send_wr=_SEND_DEPTH, max_recv_wr=self.depth)


class Connection(Resource):
    """Made by `connect` or by a `Listener`. It adds nothing to the wire, so any peer will do.

    Its methods may be called from several threads. A failed completion ends the connection, with an
    error that is both a `CompletionError` and `Disconnected`.
    """

    def __init__(self, session: Session, receives: Receives) -> None:
        self._session = session
        self._handle = session.handle
        self._posted: collections.deque[Work] = collections.deque()
        self._slots: list[list[tuple[Any, ...]]] = []
        self._unread: collections.deque[bytes] = collections.deque()
        try:
            self._buffers = SharedBuffers.join(session.pd)
            session.on_close(self._buffers.leave)
            self._buffers.scratch(1).release()  # so that a lack of memory shows now
            for number in range(receives.depth):
                buffer = self._buffers.slot(receives.size, receives.depth)
                session.on_close(buffer.close)
                request = PLAIN_SEND + buffer._local
                post = (Opcode.RECEIVE, buffer, None, buffer._handle, request, CLAIMED, number)
                self._slots.append([post])
                self._posted.extend(self._posting(number))
        except BaseException:
            session.close()
            raise

    @property
    def peer(self) -> tuple[str, int]:
        """The peer's host and port."""
        return self._session.peer

    @property
    def address(self) -> tuple[str, int]:
        """The local host and port."""
        return self._session.address

    @property
    def private_data(self) -> bytes:
        """What the peer sent with its request or reply, with the zeros that pad it."""
        return self._session.private_data

    @property
    def connected(self) -> bool:
        """False once either side has ended the connection. `recv` may still have messages."""
        return self._session.ended is None and not self._handle.closed

    @property
    def pd(self) -> ProtectionDomain:
        """Where to register memory for it. Unless you gave it, it closes with the connection."""
        self._handle.check_open()
        return self._session.pd

    @property
    def qp(self) -> QueuePair:
        """Its queue pair, for work that you post yourself. The receives are the connection's."""
        self._handle.check_open()
        return self._session.qp

    @property
    def cq(self) -> CompletionQueue:
        """Where the work that you post on `qp` finishes."""
        self._handle.check_open()
        return self._session.cq

    def send(self, data: BytesLike | Buffer, *, timeout: float | None = None) -> None:
        """Send one message, and return when the peer's adapter has it.

        It must fit the peer's receive buffer. `data` is copied, so after a timeout the connection
        goes on and the message may still arrive. A `Buffer` is sent in place, and giving up on it
        ends the connection.

        Raises:
            Disconnected: the connection has ended.
            TimedOut: the peer is silent, or is not taking messages.
        """
        run(self._send(data, deadline_after(timeout)))

    def recv(self, *, timeout: float | None = None) -> bytes:
        """The next message, whole.

        Raises:
            Disconnected: the connection has ended, and every message has been handed over.
            TimedOut: none has come.
        """
        deadline = deadline_after(timeout)
        message = self._take_message()
        return run(self._recv(deadline)) if message is None else message

    def read(
        self, into: BytesLike | Buffer, remote: RemoteBuffer, *, timeout: float | None = None
    ) -> None:
        """Fill all of `into` from the start of `remote`.

        Nothing touches `into` after this returns or raises. For a `Buffer`, or more than 64 KiB,
        that means that a timeout or Ctrl-C ends the connection.
        """
        run(self._read(into, remote, deadline_after(timeout)))

    def write(
        self, data: BytesLike | Buffer, remote: RemoteBuffer, *, timeout: float | None = None
    ) -> None:
        """Write all of `data` to the start of `remote`. Giving up works as in `read`."""
        run(self._write(data, remote, deadline_after(timeout)))

    def fetch_add(self, remote: RemoteBuffer, add: int, *, timeout: float | None = None) -> int:
        """Add to the 64-bit integer at `remote`, and return what it held before."""
        return run(self._fetch_add(remote, add, deadline_after(timeout)))

    def compare_swap(
        self, remote: RemoteBuffer, compare: int, swap: int, *, timeout: float | None = None
    ) -> int:
        """Store `swap` at `remote` if that holds `compare`, and return what it held before."""
        return run(self._compare_swap(remote, compare, swap, deadline_after(timeout)))

    def _posting(self, slot: int) -> Iterator[Work]:
        """For `_posted.extend`: one call posts and appends, so that no thread can come between."""
        return itertools.starmap(self._session.qp._recv.post, self._slots[slot])

    def _take_message(self) -> bytes | None:
        if self._handle.closed:
            raise self._handle.closed_error()
        if self._unread:
            return self._unread.popleft()
        session, posted = self._session, self._posted
        ended = session.ended  # read first: whatever arrived before the end is collected next
        if posted and posted[0].status is None:
            session.tracker.collect()
        while posted and (work := posted[0]).status is not None:
            if work.status:
                raise session.error(work)
            message = work.data
            repost = self._posting(work.context)
            # No call and no taken jump up to the repost: Python may switch threads at either.
            if posted and posted[0] is work:
                del posted[0]
                try:
                    posted.extend(repost)
                except BaseException:
                    self._unread.append(message)
                    raise
                return message
        if ended is not None:
            raise session.error()
        return None

    def _recv(self, deadline: float) -> Exchange[bytes]:
        while (message := self._take_message()) is None:
            if time.monotonic() >= deadline:
                raise TimedOut(f"no message came from {self._session.name} in time")
            yield self._session.tracker, deadline
        return message

    def _send(self, data: BytesLike | Buffer, deadline: float) -> Exchange[None]:
        post = self._session.qp.post_send
        if isinstance(data, Buffer):
            yield from self._perform(post, data, (), deadline, in_place=True)
        else:
            with byte_view("data", data) as view:
                yield from self._copy_out(post, view, (), deadline)

    def _write(
        self, data: BytesLike | Buffer, remote: RemoteBuffer, deadline: float
    ) -> Exchange[None]:
        post = self._session.qp.post_write
        if isinstance(data, Buffer):
            yield from self._perform(post, data, (remote,), deadline, in_place=True)
            return
        with byte_view("data", data) as view:
            if len(view) <= _LONGEST_COPY:
                yield from self._copy_out(post, view, (remote,), deadline)
                return
            with self.pd.register(view) as region:
                yield from self._perform(post, region, (remote,), deadline, in_place=True)

    def _read(
        self, into: BytesLike | Buffer, remote: RemoteBuffer, deadline: float
    ) -> Exchange[None]:
        post = self._session.qp.post_read
        instance("remote", remote, RemoteBuffer)
        if isinstance(into, Buffer):
            yield from self._perform(post, into, (remote,), deadline, in_place=True)
            return
        with byte_view("into", into, writable=True) as view:
            if len(view) > _LONGEST_COPY:
                with self.pd.register(view) as region:
                    yield from self._perform(post, region, (remote,), deadline, in_place=True)
                return
            with self._scratch(len(view)) as buffer:
                local = buffer[: len(view)]
                yield from self._perform(post, local, (remote,), deadline)
                view[:] = local.view

    def _fetch_add(self, remote: RemoteBuffer, add: int, deadline: float) -> Exchange[int]:
        return self._atomic(self._session.qp.post_fetch_add, (remote, add), deadline)

    def _compare_swap(
        self, remote: RemoteBuffer, compare: int, swap: int, deadline: float
    ) -> Exchange[int]:
        return self._atomic(self._session.qp.post_compare_swap, (remote, compare, swap), deadline)

    def _atomic(
        self, post: Callable[..., Work], arguments: tuple[object, ...], deadline: float
    ) -> Exchange[int]:
        with self._scratch(8) as buffer:
            yield from self._perform(post, buffer[:8], arguments, deadline)
            return int.from_bytes(buffer.view[:8], sys.byteorder)

    def _scratch(self, size: int) -> Buffer:
        self._handle.check_open()
        return self._buffers.scratch(size)

    def _copy_out(
        self,
        post: Callable[..., Work],
        view: memoryview,
        arguments: tuple[object, ...],
        deadline: float,
    ) -> Exchange[None]:
        with self._scratch(len(view)) as buffer:
            local = buffer[: len(view)]
            local.view[:] = view
            yield from self._perform(post, local, arguments, deadline)

    def _perform(
        self,
        post: Callable[..., Work],
        local: Buffer,
        arguments: tuple[object, ...],
        deadline: float,
        *,
        in_place: bool = False,
    ) -> Exchange[None]:
        session, tracker, work = self._session, self._session.tracker, None
        try:
            while True:
                if work is None:
                    if session.ended is not None or self._handle.closed:
                        raise session.error()
                    work = self._try_post(post, local, arguments)
                if work is not None and (work._claim() or work.status is not None):
                    break
                if self._handle.closed:
                    raise self._handle.closed_error()
                if time.monotonic() >= deadline:
                    raise self._too_late(work, in_place)
                yield tracker, deadline
        except BaseException as error:
            if in_place and work is not None:
                session.reclaim(work, f"{describe(work)} was given up on")
            elif in_place and not isinstance(error, Exception | GeneratorExit):
                session.end("a post was interrupted")  # the device may have it already
            raise
        if work.status:
            raise session.error(work)

    def _try_post(
        self, post: Callable[..., Work], local: Buffer, arguments: tuple[object, ...]
    ) -> Work | None:
        for _ in range(2):
            try:
                work = post(local, *arguments)
            except QueueFull:
                self._session.tracker.collect()
                continue
            work._report = CLAIMED
            return work
        return None

    def _too_late(self, work: Work | None, in_place: bool) -> TimedOut:
        name = self._session.name
        if work is None:
            return TimedOut(f"the send queue to {name} stayed full: the peer is not keeping up")
        outcome = "The connection was ended." if in_place else "It is still in flight."
        return TimedOut(
            f"{describe(work)} to {name} has not finished in time. {work._why_late()} {outcome}"
        )
