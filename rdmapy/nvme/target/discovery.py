"""The discovery log."""

from __future__ import annotations

import ipaddress

from rdmapy.nvme.target.controller import Controller
from rdmapy.nvme.wire.discovery import (
    AddressFamily,
    DiscoveryEntry,
    SubsystemType,
    pack_discovery_log,
)
from rdmapy.nvme.wire.nqn import DISCOVERY_NQN


def discovery_entry(
    address: str, port: int, nqn: str, kind: SubsystemType, port_id: int = 1
) -> DiscoveryEntry:
    ip = ipaddress.ip_address(address.partition("%")[0])
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return DiscoveryEntry(
        address_family=AddressFamily.IPV4 if ip.version == 4 else AddressFamily.IPV6,
        subsystem_type=kind,
        port_id=port_id,
        service_id=str(port),
        subsystem_nqn=nqn,
        address=str(ip),
    )


def discovery_log(controller: Controller) -> bytes:
    """This service, each subsystem that admits the host on each port that is up, and referrals."""
    catalog, here = controller.server.catalog, controller.admin_queue.link.address
    generation = catalog.generation  # first, so that a change meanwhile makes the host ask again
    places = {
        port.id: (port.numeric_address or here[0], port.number)
        for port in catalog.ports[:]
        if port in controller.server.listeners
    }
    own = controller.port.id
    places[own] = here
    entries = [discovery_entry(*here, DISCOVERY_NQN, SubsystemType.CURRENT_DISCOVERY, own)]
    entries += [
        discovery_entry(*place, subsystem.nqn, SubsystemType.NVM, port_id)
        for subsystem in list(catalog.subsystems.values())
        if subsystem.admits(controller.host.host_nqn)
        for port_id, place in places.items()
    ]
    return pack_discovery_log(entries + catalog.referrals, generation=generation)
