"""Ports, with their GID and P_Key tables."""

from __future__ import annotations

import dataclasses
import errno
import os
import socket
from ipaddress import IPv6Address

from rdmapy._base.sysfs import SysfsPort
from rdmapy._native import Pointer, check, ffi, lib
from rdmapy.verbs.enums import GidType, LinkLayer, PortState
from rdmapy.verbs.interfaces import interfaces

_LANES = {1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
_LANE_GBPS = {1: 2.5, 2: 5.0, 4: 10.0, 8: 10.0, 16: 14.0, 32: 25.0, 64: 50.0, 128: 100.0}
_MOST_GIDS_IN_ONE_CALL = 2047  # the kernel takes the size of the answer as 16 bits


@dataclasses.dataclass(frozen=True)
class Gid:
    """An entry of a port's GID table. On RoCE, IPv4 addresses appear as ::ffff:a.b.c.d.

    Its index changes when addresses come and go, so do not store that. `interface` is None on
    InfiniBand, and for an address of another network namespace.
    """

    index: int
    address: IPv6Address
    type: GidType
    interface: str | None

    def __str__(self) -> str:
        return format_gid(self.address)


@dataclasses.dataclass(frozen=True)
class Port:
    """A port as it was when it was queried. `pkeys` is the whole table, by index."""

    number: int
    state: PortState
    link_layer: LinkLayer
    mtu: int
    max_mtu: int
    rate_gbps: float | None
    lid: int
    interface: str | None
    max_message_size: int
    gids: tuple[Gid, ...]
    pkeys: tuple[int, ...]


def format_gid(gid: IPv6Address) -> str:
    return f"::ffff:{gid.ipv4_mapped}" if gid.ipv4_mapped else str(gid)


def gid_from_native(gid: Pointer) -> IPv6Address:
    return IPv6Address(ffi.buffer(gid.raw)[:])


def mtu_bytes(code: int) -> int:
    return 128 << code


def link_layer_of(attributes: Pointer) -> LinkLayer:
    if not attributes.link_layer and attributes.lid:  # old InfiniBand drivers leave it out
        return LinkLayer.INFINIBAND
    return LinkLayer(attributes.link_layer)


def query_attributes(context: Pointer, number: int) -> Pointer:
    attributes = ffi.new("struct ibv_port_attr *")
    check(lib.ibv_query_port(context, number, attributes), f"query port {number}")
    return attributes


def query_gids(context: Pointer, number: int) -> tuple[Gid, ...]:
    """The entries that are in use. On InfiniBand the others hold the subnet prefix alone."""
    return tuple(
        gid
        for gid in _read_gids(context, number)
        if gid.type != GidType.INFINIBAND or gid.index == 0 or any(gid.address.packed[8:])
    )


def _read_gids(context: Pointer, number: int) -> tuple[Gid, ...]:
    own = interfaces()
    names = {interface.number: interface.name for interface in own}
    # The table has the GIDs of every network namespace, and each numbers its interfaces anew.
    own_gids = {gid for interface in own for gid in interface.gids}

    def describe(entry: Pointer) -> Gid:
        address = gid_from_native(entry.gid)
        is_own = entry.ndev_ifindex and address in own_gids
        interface = names.get(entry.ndev_ifindex) if is_own else None
        return Gid(entry.gid_index, address, GidType(entry.gid_type), interface)

    for size in (32, _MOST_GIDS_IN_ONE_CALL):
        table = ffi.new("struct ibv_gid_entry[]", size)
        count = lib.ibv_query_gid_table(context, table, size, 0)
        if count >= 0:
            return tuple(describe(entry) for entry in table[0:count] if entry.port_num == number)
    gids, entry = [], ffi.new("struct ibv_gid_entry *")
    for index in range(query_attributes(context, number).gid_tbl_len):
        result = lib.ibv_query_gid_ex(context, number, index, entry, 0)
        if result != errno.ENODATA:
            check(result, f"read GID {index} of port {number}")
            gids.append(describe(entry))
    return tuple(gids)


def query_pkeys(context: Pointer, number: int) -> tuple[int, ...]:
    pkeys, pkey = [], ffi.new("uint16_t *")
    for index in range(query_attributes(context, number).pkey_tbl_len):
        check(lib.ibv_query_pkey(context, number, index, pkey), f"read P_Key {index}")
        pkeys.append(socket.ntohs(pkey[0]))
    return tuple(pkeys)


def _rate(context: Pointer, number: int, attributes: Pointer) -> float:
    if attributes.active_speed >= max(_LANE_GBPS):  # which stands for all that are faster, too
        name = os.fsdecode(ffi.string(lib.ibv_get_device_name(context.device)))
        if rate := SysfsPort(name, number).rate_gbps:
            return rate
    return _LANES.get(attributes.active_width, 0) * _LANE_GBPS.get(attributes.active_speed, 0)


def query_port(context: Pointer, number: int, *, with_pkeys: bool = True) -> Port:
    """On some adapters each P_Key is a firmware command."""
    attributes, gids = query_attributes(context, number), query_gids(context, number)
    return Port(
        number=number,
        state=PortState(attributes.state),
        link_layer=link_layer_of(attributes),
        mtu=mtu_bytes(attributes.active_mtu),
        max_mtu=mtu_bytes(attributes.max_mtu),
        rate_gbps=_rate(context, number, attributes) or None,
        lid=attributes.lid,
        interface=next((gid.interface for gid in gids if gid.interface), None),
        max_message_size=attributes.max_msg_sz,
        gids=gids,
        pkeys=query_pkeys(context, number) if with_pkeys else (),
    )
