"""How connection manager messages carry GIDs, IP addresses and ports."""

from __future__ import annotations

import dataclasses
import functools
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import ClassVar

from rdmapy._base.records import Record, converted, octets, uint
from rdmapy.errors import FormatError

_TCP_PORT_SPACE = 0x0106
_IPOIB_PORT_SPACE = 0x0002

# A capture names the same few hosts again and again.
_address = functools.lru_cache(maxsize=1024)(ip_address)
_gid = functools.lru_cache(maxsize=1024)(IPv6Address)


def gid(offset: int) -> IPv6Address:
    """Declare a GID field."""
    return converted(
        offset, 16, decode=_gid, encode=lambda value: IPv6Address(value).packed, default=_gid(0)
    )


def service_id(port: int, *, port_space: int = _TCP_PORT_SPACE) -> int:
    """The service ID that librdmacm asks for to reach `port`.

    `port_space` is 0x0106 (TCP) for connections and 0x0111 (UDP) for datagrams.
    """
    for name, value in ("port", port), ("port_space", port_space):
        if not 0 <= value <= 0xFFFF:
            raise ValueError(f"{name} {value} is not in the range 0 to 65535")
    return port_space << 16 | port


def port_of(service: int) -> int | None:
    """The port in a service ID, or None for one that librdmacm would not make."""
    if service >> 24 == 0x01 or service >> 16 == _IPOIB_PORT_SPACE:
        return service & 0xFFFF
    return None


class _IPHeaderLayout(Record, size=36):
    version: int = uint(0, 1)
    ip_version: int = uint(1, 1, bits=(7, 4))
    source_port: int = uint(2, 2)
    source: bytes = octets(4, 16)
    destination: bytes = octets(20, 16)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IPHeader:
    """What librdmacm puts before the caller's private data in a `Req` or `SidrReq`.

    The destination port is not here but in the service ID.
    """

    SIZE: ClassVar[int] = _IPHeaderLayout.SIZE

    source: IPv4Address | IPv6Address
    source_port: int = 0
    destination: IPv4Address | IPv6Address

    def pack(self) -> bytes:
        """The 36 bytes of the wire form.

        Raises:
            ValueError: the port is out of range, or the addresses are of different families.
        """
        source, destination = ip_address(self.source), ip_address(self.destination)
        if source.version != destination.version:
            raise ValueError(f"{source} and {destination} are of different address families")
        if not 0 <= self.source_port <= 0xFFFF:
            raise ValueError(f"source_port {self.source_port} is not in the range 0 to 65535")
        return _IPHeaderLayout(
            ip_version=source.version,
            source_port=self.source_port,
            source=source.packed.rjust(16, b"\0"),
            destination=destination.packed.rjust(16, b"\0"),
        ).pack()

    @classmethod
    def unpack(cls, data: bytes | bytearray | memoryview) -> IPHeader:
        """Read the first 36 bytes of `data`.

        Raises:
            FormatError: there are too few bytes, or they are not an IP header.
        """
        if (size := memoryview(data).nbytes) < cls.SIZE:
            raise FormatError(f"IPHeader needs {cls.SIZE} bytes, but got {size}")
        raw = _IPHeaderLayout.unpack(data)
        if raw.version != 0 or raw.ip_version not in (4, 6):
            raise FormatError(
                f"not a valid IPHeader: version {raw.version}, IP version {raw.ip_version}"
            )
        start = 12 if raw.ip_version == 4 else 0
        return cls(
            source=_address(raw.source[start:]),
            source_port=raw.source_port,
            destination=_address(raw.destination[start:]),
        )
