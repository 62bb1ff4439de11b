"""Checks of the devices, their ports and GID tables, the connection manager and the addresses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rdmapy._base.host import diagnose_no_address, diagnose_port
from rdmapy._base.sysfs import SysfsPort
from rdmapy._base.waiting import deadline_after, run
from rdmapy.cm.addresses import (
    check_usable,
    explain_unserved,
    explain_usable_addresses,
    is_routable,
    served_addresses,
)
from rdmapy.cm.names import own_addresses
from rdmapy.doctor.findings import Finding, Level, warning_if
from rdmapy.doctor.inventory import DeviceRecord
from rdmapy.errors import AddressError, RdmaError, RdmaUnavailable
from rdmapy.verbs.enums import LinkLayer, PortState
from rdmapy.verbs.path import choose_gid
from rdmapy.verbs.port import Port


def check_devices(devices: Sequence[DeviceRecord]) -> Iterator[Finding]:
    level = warning_if(not all(device.error for device in devices))
    for device in devices:
        if device.error:
            yield Finding.of("device", level, RdmaUnavailable(str(device.error)))
        else:
            yield Finding("device", Level.OK, f"{device.name} opens")


def _ports(devices: Sequence[DeviceRecord]) -> dict[SysfsPort, Port]:
    return {SysfsPort(d.name, port.number): port for d in devices for port in d.ports}


def check_ports(devices: Sequence[DeviceRecord]) -> Iterator[Finding]:
    ports, by_gid = _ports(devices), {device.name for device in devices if device.routes_by_gid}
    level = warning_if(any(port.state == PortState.ACTIVE for port in ports.values()))
    for name, port in ports.items():
        if port.state != PortState.ACTIVE:
            why = diagnose_port(name) or f"{name} is {port.state.text}.\nCheck its cable."
            yield Finding.of("port", level, RdmaUnavailable(str(why)))
            continue
        where = f" on {port.interface}" if port.interface else ""
        yield Finding("port", Level.OK, f"{name} is active{where}, with MTU {port.mtu}")
        if port.gids and port.link_layer == LinkLayer.ETHERNET and name.device in by_gid:
            yield _check_gid_table(name, port)


def _check_gid_table(name: SysfsPort, port: Port) -> Finding:
    best, used = choose_gid(port.gids), {gid.index for gid in port.gids}
    choice = f"index {best.index} for {best}"
    holes = ", ".join(str(index) for index in range(max(used)) if index not in used)
    if not holes:
        return Finding("gids", Level.OK, f"{name} has no hole in its GID table; use {choice}")
    return Finding(
        "gids",
        Level.WARNING,
        f"the GID table of {name} has holes, at index {holes}",
        "rdmapy chooses a GID by its address. A program that is given an index (`ib_write_bw -x`, "
        f"NCCL_IB_GID_INDEX) now needs {choice}, which may move when addresses change.",
    )


def check_addresses(devices: Sequence[DeviceRecord]) -> Iterator[Finding]:
    try:
        served = served_addresses()
    except RdmaError as error:
        yield Finding.of("cm", Level.FAILED, error)
        return
    yield Finding("cm", Level.OK, "the connection manager opens")
    level = warning_if(any(map(is_routable, served)))
    for name, port in _ports(devices).items():
        own = [address for address in served if served[address] == name]
        if any(map(is_routable, own)):
            hosts = ", ".join(address.host for address in own)
            yield Finding("address", Level.OK, f"{name} serves {hosts}")
        elif port.state == PortState.ACTIVE:
            yield Finding.of("address", level, diagnose_no_address(name))


def check_source(source: str, timeout: float) -> Finding:
    try:
        addresses = run(own_addresses(source, 0, deadline_after(timeout)))
        served = {address.host: port for address, port in served_addresses().items()}
        for address in addresses:
            if port := served.get(address.host):
                return Finding("source", Level.OK, f"{address.host} is served by {port}")
        check_usable(addresses[0], f"start from {source}", wildcard_ok=False)
        raise AddressError(explain_unserved(addresses[0]))
    except RdmaError as error:
        return Finding.of("source", Level.FAILED, error, advice=explain_usable_addresses())
