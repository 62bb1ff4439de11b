"""Reservations on a namespace, with which the hosts of a cluster fence each other."""

from __future__ import annotations

from typing import Protocol

from rdmapy._base.checks import integer
from rdmapy._base.waiting import Exchange, blocking, deadline_after
from rdmapy.nvme.host.request import DEFAULT_TIMEOUT
from rdmapy.nvme.wire import reservations
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.reservations import (
    AcquireAction,
    RegisterAction,
    ReleaseAction,
    ReservationNotification,
    ReservationReport,
    ReservationRequest,
    ReservationType,
)

_FIRST_REPORT_SIZE = 4096


class Sender(Protocol):
    """A namespace, by one path or by several."""

    @property
    def nsid(self) -> int: ...

    def execute(
        self, command: Command, deadline: float, *, write: bytes = b"", read: int = 0
    ) -> Exchange[bytes]: ...

    def notifications(self, deadline: float) -> Exchange[list[ReservationNotification]]: ...


class Reservations:
    """Given by `Namespace.reservations`. A host is known by its `host_id`, on all its controllers.

    Each `key` is this host's own, a number of 64 bits. A call that the state of the reservation
    forbids raises `CommandError` with `Status.RESERVATION_CONFLICT`, as fenced I/O does.
    """

    def __init__(self, sender: Sender, owner: object = None) -> None:
        self._sender = sender
        self._owner = owner  # which is closed when it is dropped

    @blocking
    def register(
        self, key: int, *, persist: bool | None = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Exchange[None]:
        """Register this host under `key`.

        `persist` sets whether the namespace's reservations outlast a loss of power.
        """
        persist = None if persist is None else bool(persist)
        request = ReservationRequest(RegisterAction.REGISTER, other_key=key, persist=persist)
        return self._send(request, timeout)

    @blocking
    def replace(
        self, key: int | None, new_key: int, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Exchange[None]:
        """Change this host's key. A `key` of None stands for whichever it has."""
        return self._change(RegisterAction.REPLACE, key, new_key, timeout)

    @blocking
    def unregister(
        self, key: int | None, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Exchange[None]:
        """Remove this host's key, and release what it alone holds. None is as for `replace`."""
        return self._change(RegisterAction.UNREGISTER, key, 0, timeout)

    @blocking
    def acquire(
        self, key: int, type: ReservationType, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Exchange[None]:
        """Reserve the namespace."""
        request = ReservationRequest(AcquireAction.ACQUIRE, key, type=_checked(type))
        return self._send(request, timeout)

    @blocking
    def release(
        self, key: int, type: ReservationType, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Exchange[None]:
        """Give up the reservation, and stay registered."""
        request = ReservationRequest(ReleaseAction.RELEASE, key, type=_checked(type))
        return self._send(request, timeout)

    @blocking
    def preempt(
        self,
        key: int,
        other_key: int,
        type: ReservationType,
        *,
        abort: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Exchange[None]:
        """Unregister the hosts that have `other_key`, and take over their reservation as `type`.

        With `abort`, their outstanding commands have also ended when this returns.
        """
        action = AcquireAction.PREEMPT_AND_ABORT if abort else AcquireAction.PREEMPT
        return self._send(ReservationRequest(action, key, other_key, _checked(type)), timeout)

    @blocking
    def clear(self, key: int, *, timeout: float | None = DEFAULT_TIMEOUT) -> Exchange[None]:
        """Release the reservation, whoever holds it, and unregister every host."""
        return self._send(ReservationRequest(ReleaseAction.CLEAR, key), timeout)

    @blocking
    def report(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> Exchange[ReservationReport]:
        """The registered hosts, and the reservation."""
        deadline, size, data = deadline_after(timeout), _FIRST_REPORT_SIZE, b""
        while len(data) < size:
            command = reservations.report(self._sender.nsid, size)
            data = yield from self._sender.execute(command, deadline, read=size)
            size = reservations.report_size(data)
        return ReservationReport.unpack(data)

    @blocking
    def notifications(
        self, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Exchange[list[ReservationNotification]]:
        """What other hosts have done to this one since the last call, oldest first.

        It does not wait for any: `Controller.get_event` does.
        """
        return self._sender.notifications(deadline_after(timeout))

    def _change(
        self, action: RegisterAction, key: int | None, new_key: int, timeout: float | None
    ) -> Exchange[None]:
        request = ReservationRequest(
            action, 0 if key is None else key, new_key, ignore_key=key is None
        )
        return self._send(request, timeout)

    def _send(self, request: ReservationRequest, timeout: float | None) -> Exchange[None]:
        command, data = reservations.build(self._sender.nsid, request)
        yield from self._sender.execute(command, deadline_after(timeout), write=data)

    def __repr__(self) -> str:
        return f"<Reservations of namespace {self._sender.nsid}>"


def _checked(type: ReservationType) -> ReservationType:
    return ReservationType(integer("type", type, min(ReservationType), max(ReservationType)))
