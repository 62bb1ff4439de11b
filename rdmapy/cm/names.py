"""The one rule for what a name means, at either end of a connection."""

from __future__ import annotations

import errno
import math
import time
from collections.abc import Callable
from typing import TypeVar

from rdmapy._base import sysfs
from rdmapy._base.checks import instance
from rdmapy._base.waiting import Exchange
from rdmapy.cm.addresses import explain_usable_addresses, is_routed_over_rdma, served_addresses
from rdmapy.cm.sockaddr import Address, interface_addresses, look_up, parse
from rdmapy.errors import (
    AddressError,
    ConnectionRejected,
    RouteError,
    TimedOut,
    Unreachable,
    VerbsError,
)
from rdmapy.verbs.interfaces import distance, interfaces, mismatch, preference_of

_T = TypeVar("_T")

# Enough for ARP to give up, or for a lost request to be sent again.
_SECONDS_FOR_A_TURN = 5


def own_addresses(name: str, port: int, deadline: float) -> Exchange[list[Address]]:
    """For an address, an interface, a device, DEVICE:PORT or a host name. The best comes first."""
    if address := parse(name, port):
        return [address]
    if (found := _addresses_on(name)) is None:
        found = yield from _look_up_own(name, deadline)
    elif not found:
        raise AddressError(
            f"{name} has no IP address for RDMA.\n{explain_usable_addresses()}",
            errno=errno.EADDRNOTAVAIL,
        )
    if len(found) > 1:
        served = served_addresses()
        found = [address for address in found if address in served] or found
    return [address._replace(port=port) for address in found]


def _look_up_own(name: str, deadline: float) -> Exchange[list[Address]]:
    """A name that fails may as well be a mistyped interface, device or port."""
    device, _, number = name.partition(":")
    if ports := ports_named(device):
        numbers = ", ".join(str(port.number) for port in ports)
        raise AddressError(f"{device} has no port {number!r}, only {numbers}", errno=errno.ENODEV)
    try:
        return (yield from look_up(name, 0, deadline))
    except AddressError as error:
        raise AddressError(
            f"{error}\nNor has this host an interface or an RDMA device of that name.",
            errno=error.errno,
        ) from None


def _addresses_on(name: str) -> list[Address] | None:
    """None if this host has no interface or device of that name."""
    if name in (interface.name for interface in interfaces()):
        on_it = (address for address, where in interface_addresses().items() if where == name)
        return sorted(on_it, key=lambda address: preference_of(address.gid))
    if ports := ports_named(name):
        return [address for address, port in served_addresses().items() if port in ports]
    return None


def is_interface_or_device(name: str) -> bool:
    return parse(name, 0) is None and _addresses_on(name) is not None


def ports_named(name: str) -> list[sysfs.SysfsPort]:
    return [p for p in sysfs.ports() if name in (p.device, f"{p.device}:{p.number}")]


def peer_addresses(host: str, port: int, deadline: float) -> Exchange[list[Address]]:
    """In the resolver's order, but for those that RDMA does not seem to reach, which come last."""
    found = yield from look_up(host, port, deadline)
    if len(found) > 1:
        found.sort(key=lambda peer: (peer.ip.is_loopback, not is_routed_over_rdma(peer)))
    return found


def choose_source(source: str, peer: Address, deadline: float) -> Exchange[Address]:
    sources = yield from own_addresses(instance("source", source, str), 0, deadline)
    best = min(sources, key=lambda own: (*mismatch(own.gid, peer.gid), distance(own.gid, peer.gid)))
    if best.ip.version != peer.ip.version:
        raise AddressError(f"cannot reach {peer} from {source}: their IP versions differ")
    return best


def try_each(
    peers: list[Address],
    attempt: Callable[[Address, float], Exchange[_T]],
    deadline: float,
    *,
    insisting: bool = True,
) -> Exchange[_T]:
    """The first `attempt(peer, deadline)` that succeeds.

    A name may have addresses that RDMA does not reach, that are silent, or that the server does not
    listen on, so each gets a turn. With `insisting`, the silent ones then share the time that is
    left, since a server may just be slow.
    """
    errors: list[Exception] = []
    turns = [(peer, _SECONDS_FOR_A_TURN if len(peers) > 1 else math.inf) for peer in peers]
    while turns:
        now = time.monotonic()
        share = (deadline - now) / len(turns)
        peer, longest = turns.pop(0)
        try:
            return (yield from attempt(peer, now + min(share, longest)))
        except (AddressError, RouteError) as error:
            errors.append(error)
        except (TimedOut, Unreachable) as error:
            errors.append(error)
            if insisting and longest < share and isinstance(error, TimedOut):
                turns.append((peer, math.inf))
        except ConnectionRejected as error:
            if any(error.private_data):
                raise
            errors.append(error)
    # The error of the attempt that got furthest.
    raise max(
        errors, key=lambda e: (isinstance(e, ConnectionRejected), not isinstance(e, VerbsError))
    )
