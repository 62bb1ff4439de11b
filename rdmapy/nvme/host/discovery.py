"""Asking a discovery service what it offers."""

from __future__ import annotations

import logging
import math
import time
import uuid

from rdmapy._base.core import core_of
from rdmapy._base.text import format_address
from rdmapy._base.waiting import Exchange, deadline_after, exchange_of
from rdmapy.errors import AddressError, ProtocolError, RouteError, TimedOut, Unreachable
from rdmapy.nvme.host.connecting import connect
from rdmapy.nvme.host.controller import Controller
from rdmapy.nvme.host.referrals import Service, referred_service
from rdmapy.nvme.host.request import DEFAULT_TIMEOUT
from rdmapy.nvme.wire.cm import DEFAULT_PORT
from rdmapy.nvme.wire.dhchap import Secret
from rdmapy.nvme.wire.discovery import DiscoveryEntry
from rdmapy.nvme.wire.hiding import blocking_with_secrets
from rdmapy.nvme.wire.nqn import DISCOVERY_NQN

_log = logging.getLogger("rdmapy.nvme")

_MOST_SERVICES = 64


@blocking_with_secrets
def discover(
    host: str,
    *,
    port: int = DEFAULT_PORT,
    source: str | None = None,
    host_nqn: str | None = None,
    host_id: uuid.UUID | None = None,
    dhchap_secret: str | Secret | None = None,
    dhchap_controller_secret: str | Secret | None = None,
    follow_referrals: bool = False,
    traffic_class: int | None = None,
    ack_timeout: int | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> Exchange[list[DiscoveryEntry]]:
    """The discovery log that `host` shows to `host_nqn`. It raises what `connect` does.

    Args:
        dhchap_secret: with `dhchap_controller_secret`, for each service that asks for them.
        follow_referrals: add the logs of the services that a log refers to by an IP address on
            RDMA, each once. One that cannot be reached is an error, unless it is in the other
            address family, or is link-local and came from a service that is not.
    """
    deadline = deadline_after(timeout)

    def left(share: float = 1) -> float | None:
        return None if deadline == math.inf else max(deadline - time.monotonic(), 0) * share

    entries: list[DiscoveryEntry] = []
    waiting, seen = [Service(host, port, source)], set()
    while waiting:
        # Those that may lead nowhere come last, and none of them may use up all the time.
        waiting.remove(service := min(waiting, key=lambda each: each.optional))
        try:
            controller = yield from exchange_of(connect)(
                service.host, subsystem=DISCOVERY_NQN, port=service.port, source=service.source,
                host_nqn=host_nqn, host_id=host_id, keep_alive=None,
                dhchap_secret=dhchap_secret, dhchap_controller_secret=dhchap_controller_secret,
                traffic_class=traffic_class, ack_timeout=ack_timeout,
                timeout=left(0.5 if service.optional else 1),
            )  # fmt: skip
        except (AddressError, RouteError, Unreachable, TimedOut) as error:
            if not service.optional:
                raise
            _log.info("not following the referral to %s: %s", format_address(service[:2]), error)
            continue
        try:
            seen.add(peer := core_of(controller.admin).session.peer)
            found = yield from exchange_of(Controller.discovery_log)(controller, timeout=left())
            yield from exchange_of(Controller.close)(controller)
        finally:
            core_of(controller).handle.close()
        entries += found
        for entry in found if follow_referrals else ():
            if (referred := referred_service(entry, peer[0], source)) and referred[:2] not in seen:
                seen.add(referred[:2])
                waiting.append(referred)
        if len(seen) > _MOST_SERVICES:
            raise ProtocolError(f"the referrals lead to more than {_MOST_SERVICES} services")
    return entries
