"""Hosts and ports, to and from the socket addresses of C."""

from __future__ import annotations

import errno
import ipaddress
import socket
import struct
from typing import NamedTuple

from rdmapy._base.blocking_call import in_own_thread
from rdmapy._base.checks import ignoring_system_errors, instance, unsigned
from rdmapy._base.descriptors import check_descriptors
from rdmapy._base.text import format_address
from rdmapy._base.waiting import Exchange
from rdmapy._native import Pointer, ffi
from rdmapy.errors import AddressError
from rdmapy.verbs.interfaces import gid_of, interfaces

_FAMILY = struct.Struct("=H")
_SIZES = {socket.AF_INET: 16, socket.AF_INET6: 28}
_STORAGE_SIZE = 128


class Address(NamedTuple):
    """An IP address with its port. `zone` is the interface index of a link-local one."""

    ip: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int = 0
    zone: int = 0

    @property
    def host(self) -> str:
        if not self.zone or not self.ip.is_link_local:
            return str(self.ip)
        with ignoring_system_errors():
            return f"{self.ip}%{socket.if_indextoname(self.zone)}"
        return f"{self.ip}%{self.zone}"

    @property
    def pair(self) -> tuple[str, int]:
        return self.host, self.port

    @property
    def gid(self) -> ipaddress.IPv6Address:
        return gid_of(self.ip)

    @property
    def lacks_zone(self) -> bool:
        return self.ip.version == 6 and self.ip.is_link_local and not self.zone

    def __str__(self) -> str:
        return format_address(self.pair)

    def to_native(self) -> Pointer:
        """A new struct sockaddr_storage."""
        port = self.port.to_bytes(2, "big")
        if self.ip.version == 4:
            packed = _FAMILY.pack(socket.AF_INET) + port + self.ip.packed
        else:
            zone = struct.pack("=I", self.zone)
            packed = _FAMILY.pack(socket.AF_INET6) + port + bytes(4) + self.ip.packed + zone
        return ffi.new(f"char[{_STORAGE_SIZE}]", packed)


def from_native(pointer: Pointer) -> Address | None:
    """None for no address, or one of another family."""
    if not pointer:
        return None
    (family,) = _FAMILY.unpack(ffi.buffer(pointer, _FAMILY.size))
    if family not in _SIZES:
        return None
    data = ffi.buffer(pointer, _SIZES[family])[:]
    port = int.from_bytes(data[2:4], "big")
    if family == socket.AF_INET:
        return Address(ipaddress.IPv4Address(data[4:8]), port)
    return Address(ipaddress.IPv6Address(data[8:24]), port, *struct.unpack("=I", data[24:28]))


def interface_addresses() -> dict[Address, str]:
    """The IP addresses of this network namespace, each with the name of its interface."""
    return {
        Address(ip, 0, interface.number * (ip.version == 6 and ip.is_link_local)): interface.name
        for interface in interfaces()
        for ip in interface.addresses
    }


def parse(host: str, port: int) -> Address | None:
    """None if `host` is a name."""
    port = unsigned("port", port, 16)
    text, _, zone = instance("host", host, str).removeprefix("[").removesuffix("]").partition("%")
    try:
        ip = ipaddress.ip_address(text)
    except ValueError:
        return None
    if isinstance(ip, ipaddress.IPv6Address) and ip.ipv4_mapped:
        return Address(ip.ipv4_mapped, port)
    if not zone:
        return Address(ip, port)
    try:
        index = int(zone) if zone.isdecimal() else socket.if_nametoindex(zone)
    except TimeoutError:  # from a signal handler
        raise
    except (OSError, ValueError):
        check_descriptors(f"look for the interface {zone!r}")
        raise AddressError(
            f"{host!r} names the interface {zone!r}, which this host lacks", errno=errno.ENODEV
        ) from None
    return Address(ip, port, unsigned("the zone", index, 32))


def look_up(host: str, port: int, deadline: float) -> Exchange[list[Address]]:
    """The addresses of `host`, in the resolver's order. `cm.names` chooses among them."""
    if address := parse(host, port):
        return [address]
    if not host or "\0" in host:
        raise ValueError(f"host must be a name or an IP address, not {host!r}")

    def ask() -> list[Address] | Exception:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            return [_from_tuple(entry[4]) for entry in found if entry[0] in _SIZES]
        except (OSError, ValueError) as error:
            return error

    answer = yield from in_own_thread(ask, deadline, f"the name {host!r} did not resolve in time")
    if isinstance(answer, Exception) or not answer:
        check_descriptors(f"resolve the name {host!r}")
        why = getattr(answer, "strerror", None) or answer
        advice = " Give the port separately." if host.count(":") == 1 else ""
        raise AddressError(f"cannot resolve the name {host!r}: {why}.{advice}", errno=errno.ENOENT)
    return list(dict.fromkeys(answer))


def _from_tuple(address: tuple[object, ...]) -> Address:
    host, port, *rest = address
    ip = ipaddress.ip_address(str(host).partition("%")[0])
    return Address(ip, int(str(port)), int(str(rest[1])) if rest else 0)
