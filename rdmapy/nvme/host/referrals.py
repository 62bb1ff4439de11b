"""What the address in a discovery entry means, given the service that sent it."""

from __future__ import annotations

import ipaddress
from typing import NamedTuple

from rdmapy.nvme.wire.cm import DEFAULT_PORT
from rdmapy.nvme.wire.discovery import DiscoveryEntry, SubsystemType, Transport


class Service(NamedTuple):
    """A discovery service to ask. An `optional` one is on a network that this host may lack."""

    host: str
    port: int
    source: str | None
    optional: bool = False


def service_of(entry: DiscoveryEntry, asked: str) -> tuple[str, int] | None:
    """The host and port of an entry from the IP address `asked`. None unless it is IP on RDMA."""
    ip = _parse(entry.address)
    if ip is None or entry.transport != Transport.RDMA:
        return None
    port, zone = entry.port or DEFAULT_PORT, asked.partition("%")[2]
    if ip.is_unspecified:
        return asked, port
    return (f"{ip}%{zone}" if zone and _needs_zone(ip) else str(ip)), port


def referred_service(entry: DiscoveryEntry, asked: str, source: str | None) -> Service | None:
    """Where a referral from the IP address `asked` leads. `source` is the caller's."""
    if entry.subsystem_type != SubsystemType.REFERRAL or not (found := service_of(entry, asked)):
        return None
    host, port = found
    ip, asked_ip = _parse(host), _parse(asked)
    assert ip is not None
    source = source_for(host, source)
    other_family = asked_ip is None or asked_ip.version != ip.version
    return Service(host, port, source, other_family or (_needs_zone(ip) and "%" not in host))


def source_for(host: str, source: str | None) -> str | None:
    """The caller's `source`, unless it is of another address family than `host`."""
    ip, source_ip = _parse(host), _parse(source or "")
    return None if ip and source_ip and source_ip.version != ip.version else source


def _needs_zone(ip: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    return ip.version == 6 and ip.is_link_local


def _parse(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Without the zone, since one in an entry names an interface of the target's."""
    try:
        ip = ipaddress.ip_address(text.strip().strip("[]").partition("%")[0])
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip
