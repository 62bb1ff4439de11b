"""Where the paths lead: as the caller has said, or as discovery services do."""

from __future__ import annotations

import inspect
import itertools
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from rdmapy._base.checks import instance, integer
from rdmapy._base.text import escape, format_address
from rdmapy._base.waiting import Exchange, exchange_of, seconds_until
from rdmapy.errors import AddressError, ProtocolError, RdmaError
from rdmapy.nvme.host.discovery import discover
from rdmapy.nvme.host.referrals import service_of, source_for
from rdmapy.nvme.wire.connect import ANY_CONTROLLER
from rdmapy.nvme.wire.discovery import SubsystemType

_log = logging.getLogger("rdmapy.nvme")

Place: TypeAlias = tuple[str, int] | tuple[str, int, str | None]

_MOST_PATHS = 64


class Address(NamedTuple):
    host: str
    port: int
    source: str | None
    controller_id: int | None = None  # if discovery has named one

    def __str__(self) -> str:
        return format_address(self[:2]) + (f" from {self.source}" if self.source else "")


def checked_addresses(places: Iterable[Place], options: dict[str, Any]) -> list[Address]:
    if "port" in options:
        raise TypeError("each address has its own port, so there is no such option")
    addresses = []
    for place in itertools.islice(places, _MOST_PATHS + 1):
        if not isinstance(place, tuple | list) or len(place) not in (2, 3):
            raise TypeError(f"addresses must be a list of (host, port), but one is {place!r}")
        host, port = place[:2]
        source = place[2] if len(place) == 3 else options.get("source")
        addresses.append(
            Address(instance("host", host, str), integer("port", port, 1, 0xFFFF), source)
        )
    if not 0 < len(addresses) <= _MOST_PATHS:
        raise ValueError(f"there must be from 1 to {_MOST_PATHS} addresses")
    return addresses


def discovered(
    services: list[Address], subsystem: str, options: dict[str, Any], deadline: float
) -> Exchange[list[Address]]:
    """One service that answers is enough, and none that is silent may use up all the time."""
    taken = inspect.signature(discover).parameters.keys() - {"source"}
    options = {name: value for name, value in options.items() if name in taken}
    found: dict[Address, None] = {}
    errors: list[RdmaError] = []
    for number, service in enumerate(services):
        left = seconds_until(deadline)
        try:
            entries = yield from exchange_of(discover)(
                service.host, port=service.port, source=service.source, follow_referrals=True,
                timeout=left and left / (len(services) - number + 1), **options,
            )  # fmt: skip
        except RdmaError as error:
            _log.info("the discovery service at %s failed: %s", service, error)
            errors.append(error)
            continue
        for entry in entries:
            is_ours = (entry.subsystem_type, entry.subsystem_nqn.strip()) == (
                SubsystemType.NVM,
                subsystem,
            )
            if is_ours and (place := service_of(entry, service.host)):
                static = None if entry.controller_id == ANY_CONTROLLER else entry.controller_id
                found[Address(*place, source_for(place[0], service.source), static)] = None
    if len(found) > _MOST_PATHS:
        raise ProtocolError(f"discovery lists {len(found)} paths, and {_MOST_PATHS} is the limit")
    if not found:
        asked = ", ".join(map(str, services))
        raise errors[0] if errors else AddressError(f"{asked} lists no path to {escape(subsystem)}")
    return list(found)
