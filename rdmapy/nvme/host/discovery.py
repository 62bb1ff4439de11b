"""Asking a discovery service what it offers."""

from __future__ import annotations

import ipaddress
import math
import time

from rdmapy._base.core import core_of
from rdmapy._base.waiting import Exchange, blocking, deadline_after, exchange_of
from rdmapy.errors import ProtocolError
from rdmapy.nvme.host.controller import Controller, connect
from rdmapy.nvme.host.request import DEFAULT_TIMEOUT
from rdmapy.nvme.wire.cm import DEFAULT_PORT
from rdmapy.nvme.wire.discovery import DiscoveryEntry, SubsystemType, Transport
from rdmapy.nvme.wire.nqn import DISCOVERY_NQN

_MOST_SERVICES = 64


@blocking
def discover(
    host: str,
    *,
    port: int = DEFAULT_PORT,
    source: str | None = None,
    host_nqn: str | None = None,
    follow_referrals: bool = False,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> Exchange[list[DiscoveryEntry]]:
    """The discovery log that `host` shows to `host_nqn`. It raises what `connect` does.

    Args:
        follow_referrals: add the logs of the services that a log refers to by an IP address on
            RDMA, each once. One that cannot be reached is an error.
    """
    deadline = deadline_after(timeout)

    def left() -> float | None:
        return None if deadline == math.inf else max(deadline - time.monotonic(), 0)

    entries: list[DiscoveryEntry] = []
    services, seen = [(host, port)], set()
    for address, number in services:  # which grows
        controller = yield from exchange_of(connect)(
            address, subsystem=DISCOVERY_NQN, port=number, source=source, host_nqn=host_nqn,
            keep_alive=None, timeout=left(),
        )  # fmt: skip
        try:
            seen.add(core_of(controller.admin).session.peer)
            found = yield from exchange_of(Controller.discovery_log)(controller, timeout=left())
            yield from exchange_of(Controller.close)(controller)
        finally:
            core_of(controller).handle.close()
        entries += found
        for referral in filter(None, map(_referral, found)) if follow_referrals else ():
            if referral not in seen:
                seen.add(referral)
                services.append(referral)
        if len(services) > _MOST_SERVICES:
            raise ProtocolError(f"the referrals lead to more than {_MOST_SERVICES} services")
    return entries


def _referral(entry: DiscoveryEntry) -> tuple[str, int] | None:
    if entry.subsystem_type != SubsystemType.REFERRAL or entry.transport != Transport.RDMA:
        return None
    try:
        address = ipaddress.ip_address(entry.address)
    except ValueError:
        return None
    return str(address), entry.port or DEFAULT_PORT
