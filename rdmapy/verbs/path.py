"""The way to a peer's port, and the choice of a local GID for it."""

from __future__ import annotations

import dataclasses
import errno
import ipaddress
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address

from rdmapy._base.checks import unsigned
from rdmapy._native import Pointer, ffi, lib
from rdmapy.errors import AddressError
from rdmapy.verbs.enums import GidType, LinkLayer
from rdmapy.verbs.interfaces import distance, gid_of, mismatch, preference_of
from rdmapy.verbs.port import (
    Gid,
    format_gid,
    gid_from_native,
    link_layer_of,
    query_attributes,
    query_gids,
)

_WIDTHS = {
    "lid": 16, "service_level": 4, "hop_limit": 8, "traffic_class": 8, "flow_label": 20,
    "path_bits": 7, "static_rate": 8,
}  # fmt: skip


def as_gid(name: str, address: str | IPv4Address | IPv6Address) -> IPv6Address:
    """A GID from its text, or from the IP address that it stands for on RoCE."""
    if isinstance(address, str):
        try:
            address = ipaddress.ip_address(address.partition("%")[0])
        except ValueError:
            raise ValueError(f"{name} must be a GID or an IP address, not {address!r}") from None
    if not isinstance(address, IPv4Address | IPv6Address):
        raise TypeError(f"{name} must be a GID or an IP address, not {type(address).__name__}")
    return gid_of(address)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Path:
    """How to reach a port: by `gid` on RoCE, and by `lid` and `service_level` on InfiniBand.

    `gid` may be given as the text of a GID or an IP address. `port` is the local port, by default
    the first active one. Without a `source_gid_index`, a local GID of the peer's address family is
    chosen when the path is used, RoCE v2 first.
    """

    gid: IPv6Address | IPv4Address | str | None = None
    lid: int = 0
    service_level: int = 0
    port: int | None = None
    source_gid_index: int | None = None
    hop_limit: int = 64
    traffic_class: int = 0
    flow_label: int = 0
    path_bits: int = 0
    static_rate: int = 0

    def __post_init__(self) -> None:
        if self.gid is not None:
            object.__setattr__(self, "gid", as_gid("gid", self.gid))
        for name, bits in _WIDTHS.items():
            unsigned(name, getattr(self, name), bits)
        for name in ("port", "source_gid_index"):
            if (number := getattr(self, name)) is not None:
                unsigned(name, number, 8)

    def __str__(self) -> str:
        return f"GID {format_gid(as_gid('gid', self.gid))}" if self.gid else f"LID {self.lid}"


def choose_gid(
    gids: Sequence[Gid],
    *,
    source: IPv6Address | None = None,
    peer: IPv6Address | None = None,
    type: GidType | None = None,
) -> Gid:
    """The entry for `source`, or the best one for talking to `peer`."""
    fitting = [gid for gid in gids if source in (None, gid.address)]
    if not fitting:
        wanted = "no GID" if source is None else f"no GID {format_gid(source)}"
        present = ", ".join(dict.fromkeys(map(str, gids))) or "none"
        raise AddressError(
            f"the port has {wanted}; its GIDs are: {present}. On RoCE they follow the IP addresses "
            "of its network interface.",
            errno=errno.EADDRNOTAVAIL,
        )

    def preference(gid: Gid) -> tuple[object, ...]:
        address = gid.address
        if gid.type == GidType.INFINIBAND:
            return (gid.index,)
        other_type = gid.type != (GidType.ROCE_V2 if type is None else type)
        foreign = gid.interface is None
        if peer is None:
            return (foreign, other_type, *preference_of(address), gid.index)
        return (*mismatch(address, peer), foreign, other_type, distance(address, peer), gid.index)

    return min(fitting, key=preference)


def source_gid(source: str, gids: Sequence[Gid]) -> IPv6Address:
    """The GID that `source` is, or the best one of the interface that it names."""
    if on_it := [gid for gid in gids if gid.interface == source]:
        return choose_gid(on_it).address
    try:
        return as_gid("source", source)
    except ValueError:
        own = ", ".join(sorted({gid.interface for gid in gids if gid.interface})) or "it has none"
        raise ValueError(
            f"source must be a GID or an IP address, or an interface of the port ({own}), "
            f"not {source!r}"
        ) from None


def path_to_native(path: Path, context: Pointer, default_port: int) -> Pointer:
    """A new struct ibv_ah_attr."""
    native = ffi.new("struct ibv_ah_attr *")
    native.port_num = port = path.port or default_port
    native.dlid, native.sl = path.lid, path.service_level
    native.src_path_bits, native.static_rate = path.path_bits, path.static_rate
    attributes = query_attributes(context, port)
    if link_layer_of(attributes) == LinkLayer.INFINIBAND and not path.lid:
        raise ValueError(f"port {port} is InfiniBand, where a path needs a LID")
    if path.gid is None:
        if (layer := link_layer_of(attributes)) != LinkLayer.INFINIBAND:
            medium = "on Ethernet" if layer == LinkLayer.ETHERNET else "not InfiniBand"
            raise ValueError(f"port {port} is {medium}, where a path needs a GID, not a LID")
        if attributes.flags & lib.IBV_QPF_GRH_REQUIRED:
            raise ValueError(f"port {port} is a virtual function, where a path needs a GID too")
        return native
    gid, route = as_gid("gid", path.gid), native.grh
    native.is_global = 1
    route.dgid.raw = gid.packed
    route.hop_limit, route.traffic_class = path.hop_limit, path.traffic_class
    route.flow_label = path.flow_label
    if path.source_gid_index is None:
        route.sgid_index = choose_gid(query_gids(context, port), peer=gid).index
    else:
        route.sgid_index = path.source_gid_index
    return native


def path_from_native(native: Pointer) -> Path:
    route = native.grh
    return Path(
        gid=gid_from_native(route.dgid) if native.is_global else None,
        lid=native.dlid,
        service_level=native.sl & 0xF,
        port=native.port_num or None,
        source_gid_index=route.sgid_index if native.is_global else None,
        hop_limit=route.hop_limit,
        traffic_class=route.traffic_class,
        flow_label=route.flow_label & 0xFFFFF,
        path_bits=native.src_path_bits & 0x7F,
        static_rate=native.static_rate,
    )


def explain_path(native: Pointer, context: Pointer) -> str:
    """Which GID is at fault, for a path that the kernel refused."""
    if not native.is_global:
        return f"Check that LID {native.dlid} and service level {native.sl} are the peer's."
    peer, index = gid_from_native(native.grh.dgid), native.grh.sgid_index
    gids = {gid.index: gid for gid in query_gids(context, native.port_num)}
    if index not in gids:
        used = ", ".join(f"{gid.index} ({gid})" for gid in gids.values()) or "none"
        return f"GID index {index} of port {native.port_num} is empty. In use: {used}."
    source = f"the local GID {gids[index]} (index {index})"
    if bool(peer.ipv4_mapped) != bool(gids[index].address.ipv4_mapped):
        return f"The peer's GID {format_gid(peer)} and {source} are of different IP versions."
    return (
        f"The peer's GID {format_gid(peer)} may not be reachable from {source}. "
        "Check the route, and that the address answers ping(8)."
    )
