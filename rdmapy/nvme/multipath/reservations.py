"""Reservation commands by any path. A target knows a host by its id, which all its paths share."""

from __future__ import annotations

from rdmapy._base.core import core_of
from rdmapy._base.waiting import Exchange
from rdmapy.errors import Disconnected
from rdmapy.nvme.host.namespace import Namespace
from rdmapy.nvme.multipath.router import Effect, Router
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.reservations import ReservationNotification


class ReservationSender:
    def __init__(self, router: Router) -> None:
        self._router, self.nsid = router, router.nsid

    def execute(
        self, command: Command, deadline: float, *, write: bytes = b"", read: int = 0
    ) -> Exchange[bytes]:
        def call(namespace: Namespace, _: float | None) -> Exchange[bytes]:
            return core_of(namespace).execute(command, deadline, write=write, read=read)

        return self._router.carry(call, Effect.NONE if read else Effect.ONCE, deadline)

    def notifications(self, deadline: float) -> Exchange[list[ReservationNotification]]:
        """Each controller has a log of its own, so one event may be told once for each path."""
        self._router.multipath.handle.check_open()
        found: list[ReservationNotification] = []
        for leg in self._router.legs():
            try:
                found += yield from leg.core.notifications(deadline)
            except Disconnected:  # its log has gone with it
                continue
        return found
