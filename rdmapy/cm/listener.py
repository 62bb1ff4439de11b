"""The server's side of making connections."""

from __future__ import annotations

import collections
import contextlib
import errno
import math
import time

from rdmapy._base.checks import BytesLike, integer
from rdmapy._base.reject_reason import RejectReason
from rdmapy._base.text import format_address
from rdmapy._base.waiting import Exchange, Signal, deadline_after, run
from rdmapy.cm.channel import served_channel
from rdmapy.cm.connection import DEFAULT_RECV_DEPTH, DEFAULT_RECV_SIZE, Connection, Receives
from rdmapy.cm.events import CMEvent
from rdmapy.cm.private_data import check_private_data_early
from rdmapy.cm.request import ConnectRequest
from rdmapy.cm.sockaddr import Address, look_up
from rdmapy.errors import (
    AddressError,
    ClosedError,
    ConnectionRejected,
    RdmaError,
    TimedOut,
    Unreachable,
)
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.handle import Handle, Resource

DEFAULT_BACKLOG = 1024
# How long a client that does not confirm may keep the next one waiting.
_STALLED_SECONDS = 1.0


class _Backlog(Signal):
    """What the service thread holds of a listener."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit
        self.requests: collections.deque[ConnectRequest] = collections.deque()
        # Replied to by `accept` but not yet confirmed, with the time of the reply.
        self.unconfirmed: dict[Connection, float] = {}
        self.failure: RdmaError | None = None
        self.closed = False

    def on_event(self, event: CMEvent) -> None:
        if event.listener is None:
            self.failure = event.error or self.failure
        elif len(self.requests) < self.limit:
            self.requests.append(ConnectRequest(event))
            if self.closed:
                self.close()
        else:
            event.id.close()
        self.notify()

    def wake(self) -> None:
        """It sleeps on the mailboxes of the unconfirmed, to pass their news on."""
        self.notify()

    def close(self) -> None:
        self.closed = True
        with contextlib.suppress(IndexError):
            while True:
                self.requests.popleft().close()
        for connection in self.unconfirmed.copy():
            if self.unconfirmed.pop(connection, None) is not None:
                connection.close()


class Listener(Resource):
    """Made by `listen`. Closing it rejects the requests that wait, and leaves connections alone."""

    def __init__(self, address: Address, backlog: int) -> None:
        self._backlog = waiting = _Backlog(backlog)
        cm_id = served_channel().create_id()
        cm_id._closes_quietly = True
        cm_id._on_event = waiting.on_event
        try:
            cm_id._bind(address)
            cm_id.listen()
        except BaseException:
            cm_id.close()
            raise

        def destroy() -> None:
            cm_id.close()
            waiting.close()

        self._address = cm_id.address or address.pair
        name = f"listener on {format_address(self._address)}"
        self._handle = Handle(name, None, destroy, (cm_id._handle,), signal=waiting)

    @property
    def address(self) -> tuple[str, int]:
        """The host and port that it listens on."""
        return self._address

    def get_request(self, *, timeout: float | None = None) -> ConnectRequest:
        """The next request, for you to accept or reject.

        Raises:
            TimedOut: none has come.
        """
        return run(self._get_request(deadline_after(timeout)))

    def accept(
        self,
        *,
        private_data: BytesLike = b"",
        recv_size: int = DEFAULT_RECV_SIZE,
        recv_depth: int = DEFAULT_RECV_DEPTH,
        pd: ProtectionDomain | None = None,
        timeout: float | None = None,
    ) -> Connection:
        """`get_request` and `ConnectRequest.accept` in one, skipping clients that have given up.

        A timeout loses no client: the next call finishes a handshake that was under way.

        Raises:
            ConnectionRejected: a client rejected the reply. The listener goes on.
            TimedOut: no connection was made.
        """
        receives = Receives(recv_size, recv_depth)
        return run(self._accept(private_data, receives, pd, deadline_after(timeout)))

    def _next_request(self) -> ConnectRequest | None:
        self._handle.check_open()
        if self._backlog.failure is not None:
            raise self._backlog.failure
        try:
            return self._backlog.requests.popleft()
        except IndexError:
            return None

    def _get_request(self, deadline: float) -> Exchange[ConnectRequest]:
        while (request := self._next_request()) is None:
            yield from self._sleep(deadline, deadline)
        return request

    def _accept(
        self,
        private_data: BytesLike,
        receives: Receives,
        pd: ProtectionDomain | None,
        deadline: float,
    ) -> Exchange[Connection]:
        data = check_private_data_early(private_data, "accept")
        backlog, unconfirmed = self._backlog, self._backlog.unconfirmed
        while True:
            self._handle.check_open()
            if connection := self._take_confirmed():
                return connection
            stalls = max(unconfirmed.copy().values(), default=-math.inf) + _STALLED_SECONDS
            if time.monotonic() < stalls:
                yield from self._sleep(deadline, min(stalls, deadline))
            elif (request := self._next_request()) is None:
                yield from self._sleep(deadline, deadline)
            elif request._abandoned:
                request.close()
            else:
                try:
                    with request:
                        connection = request._start_connection(data, receives, pd)
                except ConnectionRejected:
                    continue  # it gave up just now
                connection._session.mailbox.sleepers.append(backlog)
                unconfirmed[connection] = time.monotonic()
                if backlog.closed:
                    backlog.close()

    def _take_confirmed(self) -> Connection | None:
        backlog = self._backlog
        for connection in backlog.unconfirmed.copy():
            mailbox = connection._session.mailbox
            answered = mailbox.events or connection.closed
            if not answered or backlog.unconfirmed.pop(connection, None) is None:
                continue
            mailbox.sleepers.remove(backlog)
            backlog.notify()  # another `accept` may now begin the next handshake
            try:
                run(connection._session.accepted(0))
            except BaseException as error:
                connection.close()
                if _has_gone(error):
                    continue
                raise
            return connection
        return None

    def _sleep(self, deadline: float, wake_at: float) -> Exchange[None]:
        if time.monotonic() >= deadline:
            raise TimedOut(f"no client connected to {format_address(self._address)} in time")
        yield self._backlog, wake_at


def _has_gone(error: BaseException) -> bool:
    """Whether a handshake failed for a reason that should not stop a server's loop."""
    if isinstance(error, ConnectionRejected):
        return error.reason in (RejectReason.TIMEOUT, RejectReason.STALE_CONNECTION)
    return isinstance(error, ClosedError | Unreachable)


def listen(host: str | None, port: int, *, backlog: int = DEFAULT_BACKLOG) -> Listener:
    """Listen on `host`, or with None on every address. Port 0 picks a free port.

    Requests beyond `backlog` that you have not yet taken are rejected.

    Raises:
        AddressError: the port is in use, or no RDMA device serves the address.
    """
    return run(listening(host, port, backlog))


def listening(host: str | None, port: int, backlog: int) -> Exchange[Listener]:
    backlog = integer("backlog", backlog, 1, 1 << 20)
    addresses: list[Address] = []
    for name in (
        ("::", "0.0.0.0") if host is None or host == "" else (host,)
    ):  # IPv6 may be turned off
        addresses += yield from look_up(name, port, math.inf)
    for address in addresses[:-1]:
        try:
            return Listener(address, backlog)
        except AddressError as error:
            if error.errno == errno.EADDRINUSE:
                raise
    return Listener(addresses[-1], backlog)
