"""Finds InfiniBand's transport header in a frame, or TCP's, through whatever headers precede it.

This runs for every packet of a capture, so it reads single bytes and builds no objects. Each
function takes a frame and an offset, and returns None for traffic that cannot be RDMA. A frame
that ends too early raises IndexError.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from ipaddress import ip_address

# Where the transport header, the source and the destination start, the size of an address, and
# whether it is TCP.
Transport = tuple[int, int, int, int, bool]

_IPV4, _IPV6, _ROCE_V1 = 0x0800, 0x86DD, 0x8915
_VLAN_TAGS = frozenset({0x8100, 0x88A8, 0x9100})
_BRIDGED, _ERSPAN, _ERSPAN_III = 0x6558, 0x88BE, 0x22EB
_TCP, _UDP, _GRE = 6, 17, 47
_IPV6_EXTENSIONS = frozenset({0, 43, 60})
_ROCE_V2_PORT, _VXLAN_PORT = 4791, 4789
_ERF_INFINIBAND = 21
_ERF_ETHERNET = frozenset({2, 11, 16, 20})
# Tunnels recurse, and no real packet has this many bytes of headers.
_MAX_HEADERS = 512


def _ethernet(frame: bytes, at: int) -> Transport | None:
    return _by_ethertype(frame, frame[at + 12] << 8 | frame[at + 13], at + 14)


def _linux_cooked(frame: bytes, at: int) -> Transport | None:
    return _by_ethertype(frame, frame[at + 14] << 8 | frame[at + 15], at + 16)


def _linux_cooked_v2(frame: bytes, at: int) -> Transport | None:
    return _by_ethertype(frame, frame[at] << 8 | frame[at + 1], at + 20)


def _raw_ip(frame: bytes, at: int) -> Transport | None:
    return _by_ethertype(frame, {4: _IPV4, 6: _IPV6}.get(frame[at] >> 4, 0), at)


def _erf(frame: bytes, at: int) -> Transport | None:
    """The Endace record that ibdump wraps packets in."""
    kind, extended = frame[at + 8] & 0x7F, frame[at + 8] & 0x80
    at += 16
    while extended:
        extended = frame[at] & 0x80
        at += 8
    if kind == _ERF_INFINIBAND:
        return _infiniband(frame, at)
    return _ethernet(frame, at + 2) if kind in _ERF_ETHERNET else None


def _infiniband(frame: bytes, at: int) -> Transport | None:
    # LIDs name the ends even when a global header follows, since an answer may come without one.
    next_header = frame[at + 1] & 3
    if next_header < 2:
        return None  # a raw packet
    return at + (48 if next_header == 3 else 8), at + 6, at + 2, 2, False


def _by_ethertype(frame: bytes, ethertype: int, at: int) -> Transport | None:
    while ethertype in _VLAN_TAGS:
        ethertype = frame[at + 2] << 8 | frame[at + 3]
        at += 4
    if ethertype == _IPV4:
        if frame[at + 6] & 0x1F or frame[at + 7]:
            return None  # a later fragment, which has no UDP header
        protocol, source, size = frame[at + 9], at + 12, 4
        at += (frame[at] & 0x0F) * 4
    elif ethertype == _IPV6:
        protocol, source, size = frame[at + 6], at + 8, 16
        at += 40
        while protocol in _IPV6_EXTENSIONS:
            protocol = frame[at]
            at += 8 + frame[at + 1] * 8
    elif ethertype == _ROCE_V1:
        return at + 40, at + 8, at + 24, 16, False
    else:
        return None
    if at > _MAX_HEADERS:
        return None
    if protocol == _UDP:
        port = frame[at + 2] << 8 | frame[at + 3]
        if port == _ROCE_V2_PORT:
            return at + 8, source, source + size, size, False
        return _ethernet(frame, at + 16) if port == _VXLAN_PORT else None
    if protocol == _TCP:
        return at, source, source + size, size, True
    return _gre(frame, at) if protocol == _GRE else None


def _gre(frame: bytes, at: int) -> Transport | None:
    """What a switch wraps mirrored packets in."""
    flags, ethertype = frame[at], frame[at + 2] << 8 | frame[at + 3]
    at += 4 + 4 * (flags & 0xB0).bit_count()  # checksum, key and sequence number
    if ethertype == _ERSPAN:
        return _ethernet(frame, at + 8 if flags & 0x10 else at)  # type I has no header
    if ethertype == _ERSPAN_III:
        return _ethernet(frame, at + (20 if frame[at + 11] & 1 else 12))
    return _ethernet(frame, at) if ethertype == _BRIDGED else _by_ethertype(frame, ethertype, at)


# By the link type numbers of pcap.
FINDERS: dict[int, Callable[[bytes, int], Transport | None]] = {
    1: _ethernet,
    101: _raw_ip,
    113: _linux_cooked,
    197: _erf,
    228: _raw_ip,
    229: _raw_ip,
    247: _infiniband,
    276: _linux_cooked_v2,
}


@functools.lru_cache(maxsize=4096)
def format_host(packed: bytes) -> str:
    """A LID, an IP address or a GID. A GID that stands for an IPv4 address is shown as that."""
    if len(packed) == 2:
        return f"LID {int.from_bytes(packed, 'big')}"
    address = ip_address(packed)
    return str(getattr(address, "ipv4_mapped", None) or address)
