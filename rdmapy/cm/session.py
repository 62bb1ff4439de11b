"""A CM id with its queue pair: what `Connection` and the NVMe queues stand on.

A session is reachable from its handle, so it must never refer to the public object that owns it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any

from rdmapy._base.checks import instance
from rdmapy._base.text import format_address
from rdmapy._base.waiting import Exchange, run
from rdmapy._native import lib
from rdmapy.cm.events import CMEvent, CMEventType
from rdmapy.cm.mailbox import Mailbox
from rdmapy.cm.rejects import SILENCE
from rdmapy.errors import (
    ClosedError,
    CompletionError,
    Disconnected,
    RdmaError,
    TimedOut,
    VerbsError,
)
from rdmapy.verbs.device import open_device
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.enums import CompletionStatus
from rdmapy.verbs.failures import completion_error
from rdmapy.verbs.handle import Handle, Rank
from rdmapy.verbs.work import Work

_log = logging.getLogger("rdmapy.cm")

_FLUSH_SECONDS = 2
# The sessions on each domain that the library made itself, which closes with the last of them.
_sessions_on: dict[Handle, dict[Handle, None]] = {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueueSizes:
    """Of a session's queue pair. Its one completion queue has room for both queues."""

    max_send_wr: int
    max_recv_wr: int
    max_send_sge: int = 4
    max_recv_sge: int = 1
    max_inline_data: int = 0


class _FailedAndDisconnected(CompletionError, Disconnected):
    """A failed completion ends its connection, and a caller may be written for either."""


class Session:
    """Takes over `mailbox`, and closes it even if setting up fails.

    Attributes:
        ended: None while the connection works, else why it does not. By then the queue pair is in
            the error state, and every message that arrived is in the completion queue.
        on_end: called once, in any thread, when `ended` is set. They must not wait.
        on_close: called, last first, after the queue pair was told to close.
    """

    def __init__(self, mailbox: Mailbox, pd: ProtectionDomain | None, sizes: QueueSizes) -> None:
        self.mailbox = mailbox
        self.ended: str | None = None
        self.private_data = b""
        self.on_end: list[Callable[[], None]] = []
        self._ending = False
        self._cleanup = cleanup = contextlib.ExitStack()
        self.on_close = cleanup.callback
        try:
            self._set_up(pd, sizes)
        except BaseException:
            mailbox.close()
            cleanup.close()
            raise

    def _set_up(self, pd: ProtectionDomain | None, sizes: QueueSizes) -> None:
        cm_id = self.mailbox.id
        self.peer, self.address = cm_id.peer or ("", 0), cm_id.address or ("", 0)
        self.name = format_address(self.peer)
        if pd is None:
            device = open_device(cm_id._device_name)
            with contextlib.ExitStack() as undo:
                undo.callback(device.close)
                pd = device.create_pd()
                undo.pop_all()
            device._closes_quietly = pd._closes_quietly = True
            _sessions_on[pd._handle] = {}
        self.pd = instance("pd", pd, ProtectionDomain)
        if pd._handle in _sessions_on:
            _sessions_on[pd._handle][cm_id._handle] = None
            self.on_close(_leave_domain, pd, cm_id._handle)
        cm_id._check_device("pd", pd.device)
        self.cq = pd.device.create_cq(sizes.max_send_wr + sizes.max_recv_wr)
        self.on_close(self.cq.close)
        self.qp = cm_id.create_qp(pd, self.cq, **dataclasses.asdict(sizes))
        self.cq._closes_quietly = self.qp._closes_quietly = True
        self.tracker = self.cq._tracker
        self.handle = Handle(
            f"connection to {self.name}", None, self._destroy, (self.qp._handle,), Rank.QUEUE_PAIR,
            self.tracker,
        )  # fmt: skip
        self.qp._core.health.on_failure = self._on_qp_failure
        self.mailbox.on_event = self._on_event

    def connect(self, deadline: float, **parameters: Any) -> Exchange[None]:
        """The client's half of the handshake, with the arguments of `CMId.connect`."""
        cm_id = self.mailbox.id
        cm_id.connect(self.qp, **parameters)
        late = f"{self.name} did not answer the connection request in time.\n{SILENCE}"
        reply = yield from self.mailbox.next_event(deadline, late)
        self.private_data = reply.private_data
        if reply.type == CMEventType.CONNECT_RESPONSE:
            try:
                cm_id.establish()
            except VerbsError:
                # If the server has given up meanwhile, its event says more than this bare EINVAL.
                with contextlib.suppress(TimedOut):
                    yield from self.mailbox.next_event(time.monotonic() + 0.2, "")
                raise

    def accept(self, private_data: bytes) -> None:
        """The server's reply. `accepted` waits for the client to confirm it."""
        self.mailbox.id.accept(self.qp, private_data=private_data)

    def accepted(self, deadline: float) -> Exchange[None]:
        # A disconnect counts too: if the confirmation is lost, the client may send and leave.
        late = f"{self.name} did not confirm the connection in time"
        yield from self.mailbox.next_event(deadline, late)

    def end(self, reason: str) -> None:
        """Stop the queue pair, tell the peer and wake the waiters. Safe anywhere, at any time."""
        ending, self._ending = self._ending, True
        if ending:
            return
        _log.debug("the connection to %s ends: %s", self.name, reason)
        try:
            self.qp._core.fail(reason)
            with contextlib.suppress(ClosedError), self.mailbox.id._handle as native:
                lib.rdma_disconnect(native)  # fails, harmlessly, if it was never connected
        finally:
            self.ended = reason
            self.tracker.notify()
        for callback in self.on_end:
            callback()

    def error(self, failed: Work | None = None) -> RdmaError:
        """What to raise for a connection that has ended, or for `failed` work on it."""
        if self.handle.closed:
            return self.handle.closed_error()
        health = self.qp._core.health
        cause = health.first_error
        if failed is not None and failed.status != CompletionStatus.FLUSHED:
            cause = completion_error(failed)
        if cause is None:
            reason = self.ended or health.reason or "its queue pair failed"
            return Disconnected(f"the connection to {self.name} has ended: {reason}")
        return _FailedAndDisconnected(
            f"the connection to {self.name} has ended: {cause}",
            status=cause.status,
            work=cause.work,
            vendor_error=cause.vendor_error,
        )

    def reclaim(self, work: Work, reason: str) -> None:
        """End the connection, and block until the device has let go of the memory of `work`."""
        if work.done:
            return
        self.end(reason)
        try:
            with contextlib.suppress(RdmaError, ValueError):
                run(work._finished(time.monotonic() + _FLUSH_SECONDS))
        finally:
            if work.status is None:
                self.close()

    def close(self) -> None:
        self.handle.close()

    def _on_event(self, event: CMEvent) -> None:
        if event.type == CMEventType.DISCONNECTED:
            self.end("the peer disconnected")
        elif event.error is not None:
            self.end(str(event.error).partition("\n")[0].rstrip("."))

    def _on_qp_failure(self) -> None:
        health = self.qp._core.health
        first = health.first_error and str(health.first_error).partition("\n")[0].rstrip(".")
        self.end(
            first or health.reason or "its queue pair failed, perhaps on a request by the peer"
        )

    def _destroy(self) -> None:
        try:
            self.end("it was closed")
        finally:
            self.on_end.clear()
            self.qp._core.health.on_failure = None
            self.mailbox.close()
            self.qp.close()
            self._cleanup.close()


def _leave_domain(pd: ProtectionDomain, session: Handle) -> None:
    sessions = _sessions_on.get(pd._handle, {})
    sessions.pop(session, None)
    if not sessions:
        _sessions_on.pop(pd._handle, None)
        pd.close()
        device = pd._device
        # The program may have made more on that device; then it closes when that is dropped.
        if all(child.closed for child in device._handle.children.copy()):
            device.close()
