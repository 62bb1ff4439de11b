"""Additional reject information (ARI), whose layout depends on the reject's reason."""

from __future__ import annotations

import dataclasses
from ipaddress import IPv6Address
from typing import Any

from rdmapy._base.records import Record, converted, uint
from rdmapy._base.reject_reason import RejectReason
from rdmapy.mad.addressing import gid

INFO_SIZE = 72
_MTU_OF_CODE = {code: 128 << code for code in range(1, 6)}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class RejectInfo:
    """The additional information of a `Rej`. Its reason decides which attributes are not None.

    Attributes:
        guid: for a timeout, the adapter that gave up.
        gid: a GID that would do, or where a redirect points.
        lid: likewise.
        sl: likewise, a service level.
        traffic_class: likewise.
        flow_label: likewise.
        hop_limit: a hop limit that would do.
        packet_rate: a rate code that would do.
        mtu: an MTU that would do, in bytes.
        pkey: for a port and CM redirect, the partition to ask in.
        qpn: likewise, the queue pair to ask.
        qkey: likewise, its Q_Key.
        data: the bytes themselves, if the reason has no layout or they do not fit it.
    """

    guid: int | None = None
    gid: IPv6Address | None = None
    lid: int | None = None
    sl: int | None = None
    traffic_class: int | None = None
    flow_label: int | None = None
    hop_limit: int | None = None
    packet_rate: int | None = None
    mtu: int | None = None
    pkey: int | None = None
    qpn: int | None = None
    qkey: int | None = None
    data: bytes | None = None

    def __repr__(self) -> str:
        return f"RejectInfo({', '.join(f'{k}={v!r}' for k, v in present_fields(self).items())})"


def present_fields(info: RejectInfo) -> dict[str, Any]:
    return {name: value for name, value in vars(info).items() if value is not None}


def _decode_mtu(data: bytes) -> int:
    if data[0] >> 4 not in _MTU_OF_CODE:
        raise ValueError(f"{data[0] >> 4} is not an MTU code")
    return _MTU_OF_CODE[data[0] >> 4]


def _encode_mtu(mtu: int) -> bytes:
    for code, size in _MTU_OF_CODE.items():
        if size == mtu:
            return bytes([code << 4])
    raise ValueError(f"{mtu} is not 256, 512, 1024, 2048 or 4096")


class _Guid(Record, size=8):
    guid: int = uint(0, 8)


class _Gid(Record, size=16):
    gid: IPv6Address = gid(0)


class _Lid(Record, size=2):
    lid: int = uint(0, 2)


class _ServiceLevel(Record, size=1):
    sl: int = uint(0, 1, bits=(7, 4))


class _TrafficClass(Record, size=1):
    traffic_class: int = uint(0, 1)


class _HopLimit(Record, size=1):
    hop_limit: int = uint(0, 1)


class _PacketRate(Record, size=1):
    packet_rate: int = uint(0, 1, bits=(7, 2))


class _FlowLabel(Record, size=3):
    flow_label: int = uint(0, 3, bits=(23, 4))


class _Mtu(Record, size=1):
    mtu: int = converted(0, 1, decode=_decode_mtu, encode=_encode_mtu, default=256)


class _Redirect(Record, size=INFO_SIZE):
    """The redirection part of a ClassPortInfo."""

    gid: IPv6Address = gid(8)
    traffic_class: int = uint(24, 1)
    sl: int = uint(25, 1, bits=(7, 4))
    flow_label: int = uint(25, 3, bits=(19, 0))
    lid: int = uint(28, 2)
    pkey: int = uint(30, 2)
    qpn: int = uint(33, 3)
    qkey: int = uint(36, 4)


_LAYOUTS: dict[int, type[Record]] = {
    RejectReason.TIMEOUT: _Guid,
    RejectReason.INVALID_GID: _Gid,
    RejectReason.INVALID_ALTERNATE_GID: _Gid,
    RejectReason.INVALID_LID: _Lid,
    RejectReason.INVALID_ALTERNATE_LID: _Lid,
    RejectReason.INVALID_SL: _ServiceLevel,
    RejectReason.INVALID_ALTERNATE_SL: _ServiceLevel,
    RejectReason.INVALID_TRAFFIC_CLASS: _TrafficClass,
    RejectReason.INVALID_ALTERNATE_TRAFFIC_CLASS: _TrafficClass,
    RejectReason.INVALID_HOP_LIMIT: _HopLimit,
    RejectReason.INVALID_ALTERNATE_HOP_LIMIT: _HopLimit,
    RejectReason.INVALID_PACKET_RATE: _PacketRate,
    RejectReason.INVALID_ALTERNATE_PACKET_RATE: _PacketRate,
    RejectReason.INVALID_FLOW_LABEL: _FlowLabel,
    RejectReason.INVALID_ALTERNATE_FLOW_LABEL: _FlowLabel,
    RejectReason.INVALID_MTU: _Mtu,
    RejectReason.PORT_REDIRECT: _Gid,
    RejectReason.PORT_AND_CM_REDIRECT: _Redirect,
}


def unpack_info(reason: int, data: bytes) -> RejectInfo:
    if not data:
        return RejectInfo()
    try:
        return RejectInfo(**vars(_LAYOUTS[reason].unpack(data)))
    except (KeyError, ValueError):
        return RejectInfo(data=data)


def pack_info(reason: RejectReason, info: RejectInfo) -> bytes:
    given = present_fields(info)
    if given.keys() <= {"data"}:
        data = bytes(memoryview(given.get("data", b"")))
        if len(data) > INFO_SIZE:
            raise ValueError(f"{len(data)} bytes of reject information are more than {INFO_SIZE}")
        return data
    layout = _LAYOUTS.get(reason)
    allowed = [field.name for field in dataclasses.fields(layout)] if layout else []
    if layout is None or given.keys() - allowed:
        raise ValueError(
            f"a reject with reason {reason} ({reason.text}) carries "
            f"{', '.join(allowed) + ' or else ' if allowed else 'only '}data, not {info}"
        )
    return layout(**given).pack()
