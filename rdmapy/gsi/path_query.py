"""Asking the subnet administrator for the LID behind a GID, which InfiniBand routes by."""

from __future__ import annotations

import errno
import pathlib
from ipaddress import IPv6Address

from rdmapy._base.descriptors import if_present
from rdmapy._base.records import Record, octets, uint
from rdmapy._base.sysfs import SysfsPort
from rdmapy.errors import RouteError
from rdmapy.mad import Mad
from rdmapy.verbs.path import Path

_SUBNET_ADMINISTRATION, _VERSION, _GET, _PATH_RECORD = 0x03, 2, 0x01, 0x35
_WELL_KNOWN_GUID = bytes.fromhex("0200000000000002")
# The fields of the query that count: both GIDs, reversible, and the number of paths.
_COMPONENTS = 1 << 2 | 1 << 3 | 1 << 11 | 1 << 12


class _PathRecord(Record, size=96):
    """The data of the MAD: 32 bytes of RMPP and SA headers, and then the record."""

    component_mask: int = uint(24, 8)
    destination_gid: bytes = octets(40, 16)
    source_gid: bytes = octets(56, 16)
    destination_lid: int = uint(72, 2)
    flow_label: int = uint(76, 4, bits=(27, 8))
    hop_limit: int = uint(76, 4, bits=(7, 0))
    traffic_class: int = uint(80, 1)
    reversible: int = uint(81, 1, bits=(7, 7))
    paths: int = uint(81, 1, bits=(6, 0))
    service_level: int = uint(85, 1, bits=(3, 0))


def query(source: IPv6Address, destination: IPv6Address) -> Mad:
    record = _PathRecord(
        component_mask=_COMPONENTS,
        destination_gid=destination.packed,
        source_gid=source.packed,
        reversible=1,
        paths=1,
    )
    return Mad(
        mgmt_class=_SUBNET_ADMINISTRATION,
        class_version=_VERSION,
        method=_GET,
        attribute_id=_PATH_RECORD,
        data=record.pack(),
    )


def path_in(response: Mad, destination: IPv6Address) -> Path:
    record = _PathRecord.unpack(response.data)
    if response.status or not record.destination_lid:
        raise RouteError(
            f"the subnet administrator knows no path to GID {destination} (status "
            f"{response.status:#06x}). Check the GID, and that the two ports share a partition.",
            errno=errno.EHOSTUNREACH,
        )
    return Path(
        gid=destination,
        lid=record.destination_lid,
        service_level=record.service_level,
        hop_limit=record.hop_limit or 1,
        traffic_class=record.traffic_class,
        flow_label=record.flow_label,
    )


def administrator(device: str, port: int, own_gid: IPv6Address | None = None) -> Path:
    """With `own_gid`, for a virtual function, the path has the administrator's GID too."""
    folder = pathlib.Path(SysfsPort(device, port).folder)
    lid = level = 0
    with if_present(f"read {folder}"):
        lid, level = (int((folder / name).read_text(), 0) for name in ("sm_lid", "sm_sl"))
    if not lid:
        raise RouteError(
            f"port {port} of {device} knows no subnet manager to ask for the LID of a GID. "
            "Check that one runs, or give the LID.",
            errno=errno.ENETUNREACH,
        )
    gid = own_gid and IPv6Address(own_gid.packed[:8] + _WELL_KNOWN_GUID)
    return Path(gid=gid, lid=lid, service_level=level)
