"""The order of the checks. One that needs what has already failed is left out."""

from __future__ import annotations

from collections.abc import Iterator

from rdmapy.cm.path_options import PathOptions
from rdmapy.doctor.findings import Finding, Level
from rdmapy.doctor.host_checks import check_addresses, check_devices, check_ports, check_source
from rdmapy.doctor.inventory import take_inventory
from rdmapy.doctor.peer_checks import check_peer
from rdmapy.doctor.process_checks import check_fork, check_locked_memory, check_resources
from rdmapy.errors import RdmaUnavailable
from rdmapy.verbs.device import list_devices


def examine(
    host: str | None, *, source: str | None, traffic_class: int | None = None, timeout: float
) -> Iterator[Finding]:
    """Check this host, and then the way to `host`. Each step towards it may take `timeout`."""
    blocked = False
    for finding in _examine_this_host():
        blocked |= finding.prevents_rdma
        yield finding
    if source is not None:
        finding = _not_tried("source", source) if blocked else check_source(source, timeout)
        blocked |= finding.level is Level.FAILED
        yield finding
    if host is not None and blocked:
        yield _not_tried("resolve", host)
    elif host is not None:
        yield from check_peer(host, source, PathOptions(traffic_class), timeout)


def _not_tried(check: str, address: str) -> Finding:
    return Finding(check, Level.SKIPPED, f"{address} was not tried", "Fix the failures first.")


def _examine_this_host() -> Iterator[Finding]:
    try:
        list_devices()
    except RdmaUnavailable as error:
        yield Finding.of("library", Level.FAILED, error)
        return
    yield Finding("library", Level.OK, "libibverbs and librdmacm are loaded")
    try:
        devices = take_inventory()
    except RdmaUnavailable as error:
        yield Finding.of("device", Level.FAILED, error)
        return
    yield from check_devices(devices)
    usable = [device for device in devices if not device.error]
    if not usable:
        return
    yield from check_ports(usable)
    yield from check_addresses(usable)
    yield check_locked_memory()
    yield from map(check_resources, usable)
    yield check_fork(usable[0].name)
