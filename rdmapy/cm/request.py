"""A client's request, until it is answered."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeVar

from rdmapy._base.checks import BytesLike, instance
from rdmapy._base.text import format_address
from rdmapy._base.waiting import Exchange, deadline_after, run
from rdmapy._native import lib
from rdmapy.cm.connection import DEFAULT_RECV_DEPTH, DEFAULT_RECV_SIZE, Connection, Receives
from rdmapy.cm.events import CMEvent
from rdmapy.cm.mailbox import Mailbox
from rdmapy.cm.session import QueueSizes, Session
from rdmapy.errors import ClosedError, ConnectionRejected, VerbsError
from rdmapy.verbs.device import Device
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.handle import Handle, Resource

_T = TypeVar("_T")


class ConnectRequest(Resource):
    """Accept it or reject it. One that is closed or dropped unanswered is rejected."""

    _closes_quietly = True

    def __init__(self, event: CMEvent) -> None:
        self._mailbox = mailbox = Mailbox(event.id)
        self._private_data = event.private_data
        self._peer = event.id.peer or ("", 0)
        self._address = event.id.address or ("", 0)
        # Whoever takes the mailbox out of here answers the request.
        self._unanswered = unanswered = [mailbox]

        def drop() -> None:
            with contextlib.suppress(IndexError):
                unanswered.pop().close()  # the kernel then rejects it

        name = f"connection request of {format_address(self._peer)}"
        self._handle = Handle(name, None, drop, (event.id._channel._handle,))

    @property
    def private_data(self) -> bytes:
        """What the client sent along, with the zeros that pad it."""
        return self._private_data

    @property
    def peer(self) -> tuple[str, int]:
        """The client's host and port."""
        return self._peer

    @property
    def address(self) -> tuple[str, int]:
        """The local host and port that it called."""
        return self._address

    @property
    def device(self) -> Device:
        """The device that it came in on, for making a `pd`. It stays open while you use it."""
        self._handle.check_open()
        return self._mailbox.id.device

    def accept(
        self,
        *,
        private_data: BytesLike = b"",
        recv_size: int = DEFAULT_RECV_SIZE,
        recv_depth: int = DEFAULT_RECV_DEPTH,
        pd: ProtectionDomain | None = None,
        timeout: float | None = None,
    ) -> Connection:
        """Post receives, reply, and wait for the client to confirm. The options are `connect`'s.

        `private_data` has up to 196 bytes. If setting up fails, the client is rejected.

        Raises:
            ConnectionRejected: the client gave up, or rejected the reply.
            RegistrationError: there is no memory for the buffers.
        """
        receives = Receives(recv_size, recv_depth)
        return run(self._accept(private_data, receives, pd, deadline_after(timeout)))

    def reject(self, private_data: BytesLike = b"") -> None:
        """Refuse it, with up to 148 bytes for the client. Fine even if the client has given up."""
        self._check_unanswered()
        data = self._mailbox.id._check_private_data(private_data, "reject")
        mailbox = self._take()
        try:
            with contextlib.suppress(ConnectionRejected, VerbsError):
                mailbox.id.reject(data)
        finally:
            mailbox.close()

    @property
    def _abandoned(self) -> bool:
        return self._mailbox.id._client_gave_up()

    def _check_unanswered(self) -> None:
        if self._handle.inherited:
            raise self._handle.closed_error()
        if not self._unanswered:
            raise ClosedError(f"the {self._handle.name} has been answered already")

    def _take(self) -> Mailbox:
        self._check_unanswered()
        mailbox = self._unanswered.pop()
        self._handle.close()
        return mailbox

    def _reply(
        self,
        private_data: BytesLike,
        pd: ProtectionDomain | None,
        sizes: QueueSizes,
        prepare: Callable[[Session], _T],
        failure_data: bytes = b"",
    ) -> _T:
        """Make a session, `prepare` it and send the reply. `Session.accepted` comes next.

        If anything fails, the client is rejected with `failure_data`.
        """
        self._check_unanswered()
        cm_id = self._mailbox.id
        data = cm_id._check_private_data(private_data, "accept")
        if pd is not None:
            cm_id._check_device("pd", instance("pd", pd, ProtectionDomain).device)
        mailbox, session = self._take(), None
        # Held in use, so that the id outlives a failed session and can still reject with data.
        with cm_id._handle as native:
            try:
                session = Session(mailbox, pd, sizes)
                session.private_data = self._private_data
                made = prepare(session)
                session.accept(data)
            except BaseException:
                lib.rdma_reject(native, failure_data, len(failure_data))
                (session or mailbox).close()
                raise
        return made

    def _start_connection(
        self, private_data: BytesLike, receives: Receives, pd: ProtectionDomain | None
    ) -> Connection:
        return self._reply(
            private_data, pd, receives.queue_sizes, lambda s: Connection(s, receives)
        )

    def _accept(
        self,
        private_data: BytesLike,
        receives: Receives,
        pd: ProtectionDomain | None,
        deadline: float,
    ) -> Exchange[Connection]:
        connection = self._start_connection(private_data, receives, pd)
        try:
            yield from connection._session.accepted(deadline)
        except BaseException:
            connection.close()
            raise
        return connection
