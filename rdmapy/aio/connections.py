"""Connections and listeners under asyncio."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from rdmapy._base.checks import BytesLike
from rdmapy._base.waiting import Exchange, deadline_after
from rdmapy.aio.driver import drive
from rdmapy.aio.face import Face, Opening
from rdmapy.cm import connection, connector, listener, request
from rdmapy.cm.connection import DEFAULT_RECV_DEPTH, DEFAULT_RECV_SIZE, Receives
from rdmapy.errors import ConnectionRejected
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.completion_queue import CompletionQueue
from rdmapy.verbs.device import Device
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.queue_pair import QueuePair
from rdmapy.verbs.remote import RemoteBuffer

_B = TypeVar("_B")
_F = TypeVar("_F")


async def _wrapped(
    face: Callable[[_B], _F], exchange: Callable[[float], Exchange[_B]], timeout: float | None
) -> _F:
    """The timeout starts when this is awaited."""
    return face(await drive(exchange(deadline_after(timeout))))


class Connection(Face[connection.Connection]):
    """`rdmapy.Connection` with `await`. Cancelling a call is like its timeout."""

    @property
    def peer(self) -> tuple[str, int]:
        """The peer's host and port."""
        return self._blocking.peer

    @property
    def address(self) -> tuple[str, int]:
        """The local host and port."""
        return self._blocking.address

    @property
    def private_data(self) -> bytes:
        """What the peer sent with its request or reply, with the zeros that pad it."""
        return self._blocking.private_data

    @property
    def connected(self) -> bool:
        """False once either side has ended the connection."""
        return self._blocking.connected

    @property
    def pd(self) -> ProtectionDomain:
        """Where to register memory for it."""
        return self._blocking.pd

    @property
    def qp(self) -> QueuePair:
        """Its queue pair, for work that you post yourself."""
        return self._blocking.qp

    @property
    def cq(self) -> CompletionQueue:
        """Where the work that you post on `qp` finishes."""
        return self._blocking.cq

    async def send(self, data: BytesLike | Buffer, *, timeout: float | None = None) -> None:
        """Send one message. If this is cancelled, the message may still arrive."""
        await drive(self._blocking._send(data, deadline_after(timeout)))

    async def recv(self, *, timeout: float | None = None) -> bytes:
        """The next message. If this is cancelled, the message stays for the next call."""
        return await drive(self._blocking._recv(deadline_after(timeout)))

    async def read(
        self, into: BytesLike | Buffer, remote: RemoteBuffer, *, timeout: float | None = None
    ) -> None:
        """Fill all of `into` from the start of `remote`."""
        await drive(self._blocking._read(into, remote, deadline_after(timeout)))

    async def write(
        self, data: BytesLike | Buffer, remote: RemoteBuffer, *, timeout: float | None = None
    ) -> None:
        """Write all of `data` to the start of `remote`."""
        await drive(self._blocking._write(data, remote, deadline_after(timeout)))

    async def fetch_add(
        self, remote: RemoteBuffer, add: int, *, timeout: float | None = None
    ) -> int:
        """Add to the 64-bit integer at `remote`, and return what it held before."""
        return await drive(self._blocking._fetch_add(remote, add, deadline_after(timeout)))

    async def compare_swap(
        self, remote: RemoteBuffer, compare: int, swap: int, *, timeout: float | None = None
    ) -> int:
        """Store `swap` at `remote` if that holds `compare`, and return what it held before."""
        deadline = deadline_after(timeout)
        return await drive(self._blocking._compare_swap(remote, compare, swap, deadline))


class ConnectRequest(Face[request.ConnectRequest]):
    """`rdmapy.ConnectRequest` with `await`."""

    @property
    def private_data(self) -> bytes:
        """What the client sent along, with the zeros that pad it."""
        return self._blocking.private_data

    @property
    def peer(self) -> tuple[str, int]:
        """The client's host and port."""
        return self._blocking.peer

    @property
    def address(self) -> tuple[str, int]:
        """The local host and port that it called."""
        return self._blocking.address

    @property
    def device(self) -> Device:
        """The device that it came in on."""
        return self._blocking.device

    def accept(
        self,
        *,
        private_data: BytesLike = b"",
        recv_size: int = DEFAULT_RECV_SIZE,
        recv_depth: int = DEFAULT_RECV_DEPTH,
        pd: ProtectionDomain | None = None,
        timeout: float | None = None,
    ) -> Opening[Connection]:
        """Reply, and wait for the client to confirm."""
        accept = partial(self._blocking._accept, private_data, Receives(recv_size, recv_depth), pd)
        return Opening(_wrapped(Connection, accept, timeout))

    def reject(self, private_data: BytesLike = b"") -> None:
        """Refuse it. This does not wait, so it is not awaited."""
        self._blocking.reject(private_data)


class Listener(Face[listener.Listener]):
    """`rdmapy.Listener` with `await`. Cancelling a call loses no client."""

    @property
    def address(self) -> tuple[str, int]:
        """The host and port that it listens on."""
        return self._blocking.address

    async def get_request(self, *, timeout: float | None = None) -> ConnectRequest:
        """The next request, for you to accept or reject."""
        return await _wrapped(ConnectRequest, self._blocking._get_request, timeout)

    def accept(
        self,
        *,
        private_data: BytesLike = b"",
        recv_size: int = DEFAULT_RECV_SIZE,
        recv_depth: int = DEFAULT_RECV_DEPTH,
        pd: ProtectionDomain | None = None,
        timeout: float | None = None,
    ) -> Opening[Connection]:
        """The next connection."""
        accept = partial(self._blocking._accept, private_data, Receives(recv_size, recv_depth), pd)
        return Opening(_wrapped(Connection, accept, timeout))


def connect(
    host: str,
    port: int,
    *,
    private_data: BytesLike = b"",
    source: str | None = None,
    recv_size: int = DEFAULT_RECV_SIZE,
    recv_depth: int = DEFAULT_RECV_DEPTH,
    pd: ProtectionDomain | None = None,
    wait_for_listener: bool = False,
    rejected_as: type[ConnectionRejected] = ConnectionRejected,
    timeout: float | None = connector.DEFAULT_TIMEOUT,
) -> Opening[Connection]:
    """`rdmapy.connect`, for `await` or `async with`."""
    connecting = partial(
        connector.connecting, host, port, private_data, source, Receives(recv_size, recv_depth), pd,
        wait_for_listener, rejected_as,
    )  # fmt: skip
    return Opening(_wrapped(Connection, connecting, timeout))


def listen(
    host: str | None, port: int, *, backlog: int = listener.DEFAULT_BACKLOG
) -> Opening[Listener]:
    """`rdmapy.listen`, for `await` or `async with`."""
    return Opening(_wrapped(Listener, lambda _: listener.listening(host, port, backlog), None))
