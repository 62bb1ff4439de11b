"""Which of this host's addresses can do RDMA, and words for those that cannot."""

from __future__ import annotations

import contextlib
import errno
import socket

from rdmapy._base import sysfs
from rdmapy._base.descriptors import check_descriptors, if_present
from rdmapy._base.host import (
    Diagnosis,
    diagnose_no_address,
    diagnose_port,
    diagnose_unlisted,
    errno_error,
    explain_no_cm,
    explain_no_device,
    sentences,
)
from rdmapy._base.sysfs import SysfsPort
from rdmapy._base.text import format_address
from rdmapy._native import Pointer, error_number, lib
from rdmapy.cm.sockaddr import Address, interface_addresses, parse
from rdmapy.errors import AddressError, RdmaError, RdmaUnavailable, VerbsError
from rdmapy.verbs.context import device_name
from rdmapy.verbs.device import list_devices
from rdmapy.verbs.enums import PortState
from rdmapy.verbs.handle import Handle
from rdmapy.verbs.interfaces import preference_of
from rdmapy.verbs.port import query_attributes


def create_event_channel(handle: Handle) -> Pointer:
    check_descriptors("open the RDMA connection manager")  # which loads providers, once
    channel = handle.try_create(lib.rdma_create_event_channel, (), lib.rdma_destroy_event_channel)
    if not channel:
        code = error_number(-1)
        handle.close()
        raise RdmaUnavailable(explain_no_cm(code) if list_devices() else explain_no_device())
    return channel


def _serving_port(channel: Handle, address: Address) -> SysfsPort | None:
    # Binding is the one test that holds for RoCE, IP over InfiniBand and iWARP alike.
    handle = Handle("CM id", None, (channel,))
    arguments = (channel.pointer, 0, lib.RDMA_PS_TCP)
    if not (scratch := handle.try_create(lib.rp_create_cm_id, arguments, lib.rdma_destroy_id)):
        raise RdmaUnavailable(explain_no_cm(error_number(-1)))
    try:
        if lib.rdma_bind_addr(scratch, address.to_native()) or not scratch.verbs:
            return None
        if query_attributes(scratch.verbs, scratch.port_num).state != PortState.ACTIVE:
            return None
        return SysfsPort(device_name(scratch.verbs.device), scratch.port_num)
    finally:
        handle.close()


def served_addresses() -> dict[Address, SysfsPort]:
    """The addresses of `local_addresses`, in its order, each with its port."""
    candidates = [address for address in interface_addresses() if not address.ip.is_loopback]
    candidates.sort(key=lambda address: preference_of(address.gid))
    channel = Handle("CM channel")
    try:
        create_event_channel(channel)
        ports = {address: _serving_port(channel, address) for address in candidates}
        if not all(ports.values()):  # librdmacm opens each device at its first address
            check_descriptors("look for this host's RDMA addresses")
    finally:
        channel.close()
    return {address: port for address, port in ports.items() if port}


def local_addresses() -> list[str]:
    """The IP addresses of this host that an active RDMA port serves.

    IPv4 comes first, and link-local addresses last, with their zone.

    Raises:
        RdmaUnavailable: this host cannot do RDMA.
    """
    return [address.host for address in served_addresses()]


def is_routable(address: Address) -> bool:
    """Every interface has a link-local IPv6 address, so one says nothing of how it was set up."""
    return not (address.ip.version == 6 and address.ip.is_link_local)


def explain_usable_addresses() -> str:
    """One line: the addresses that work, and why there is no routable one if there is none."""
    try:
        served = served_addresses()
    except RdmaError as error:  # this may be the service thread, describing another error
        return _one_line(str(error))
    listed = f"This host's RDMA addresses are: {', '.join(address.host for address in served)}."
    if any(map(is_routable, served)):
        return listed
    if not served:
        listed = "No address of this host, in this network namespace, is on an active RDMA port."
    devices = list_devices()
    ports = [port for port in sysfs.ports() if port.device in devices]
    if not ports:
        return listed
    port = min(ports, key=lambda port: port.state != "ACTIVE")
    return f"{listed} {_one_line(diagnose_port(port) or diagnose_no_address(port))}"


def _one_line(diagnosis: Diagnosis | str) -> str:
    return sentences(diagnosis).replace("\n", " ")


def _interface_of(address: Address) -> str | None:
    """None if the address is not local."""
    return interface_addresses().get(address._replace(port=0))


def _interface_towards(host: str) -> str | None:
    """The interface of the address that the routing table picks. No packet is sent."""
    with if_present(f"look for the route to {host}"), contextlib.suppress(ValueError):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(socket.getaddrinfo(host, 9, family, flags=socket.AI_NUMERICHOST)[0][4])
            text, _, *scope = probe.getsockname()
        if source := parse(text, 0):
            return _interface_of(source._replace(zone=scope[1]) if scope else source)
    return None


def ports_under(interface: str) -> list[SysfsPort]:
    interfaces = sysfs.with_lower_interfaces(interface)
    return [port for port in sysfs.ports() if port.local_interface in interfaces]


def is_routed_over_rdma(peer: Address) -> bool:
    interface = _interface_towards(peer.host)
    return bool(interface and ports_under(interface))


def _fault_of(ports: list[SysfsPort]) -> Diagnosis | None:
    """None if one of them works, as is enough for a bond."""
    devices = list_devices()
    faults = [
        diagnose_port(port) if port.device in devices else diagnose_unlisted(port.device)
        for port in ports
    ]
    return faults[0] if faults and all(faults) else None


def check_usable(address: Address, action: str, *, wildcard_ok: bool) -> None:
    """Refuse addresses that the kernel would accept and then fail on without saying why."""
    ip = address.ip
    # On InfiniBand the kernel takes a loopback address for the first active port.
    unserved = ip.is_loopback and not any(port.is_infiniband for port in sysfs.ports())
    if unserved or (ip.is_unspecified and not wildcard_ok):
        raise AddressError(
            f"cannot {action}: no RDMA device serves {ip}.\n{explain_usable_addresses()}",
            errno=errno.ENODEV,
        )
    if address.lacks_zone:
        raise AddressError(
            f"cannot {action}: a link-local address needs its zone, as in {ip}%INTERFACE.\n"
            + explain_usable_addresses(),
            errno=errno.EINVAL,
        )


def bind_error(code: int, address: Address, action: str) -> AddressError:
    if code == errno.EADDRNOTAVAIL and address.port and _can_be_bound(address):
        code = errno.EADDRINUSE  # the kernel's code differs when either binding is a wildcard
    if code == errno.EADDRINUSE:
        advice = "Another RDMA program has that port; `rdma resource show cm_id` lists them."
    elif code == errno.EACCES:
        advice = "Ports below 1024 need CAP_NET_BIND_SERVICE."
    else:
        check_descriptors(action)
        advice = explain_unserved(address)
    return errno_error(AddressError, code, action, advice)


def _can_be_bound(address: Address) -> bool:
    return address.ip.is_unspecified or address.host in local_addresses()


def explain_unserved(address: Address) -> str:
    """Why `address` is not among `local_addresses`, as two lines."""
    host, interface = address.host, _interface_of(address)
    if interface is None:
        return f"{host} is not an address of this host.\n{explain_usable_addresses()}"
    ports = ports_under(interface)
    if fault := _fault_of(ports):
        return f"No RDMA device serves {host}: {fault}"
    why = (
        f"{ports[0]} has no GID for it, as while {interface} is down or checks for duplicates"
        if ports
        else f"it is on {interface}, which has none"
    )
    return f"No RDMA device serves {host}: {why}.\n{explain_usable_addresses()}"


def explain_fault_towards(host: str) -> str | None:
    """What is wrong with the local port that leads to `host`, if anything is."""
    interface = _interface_towards(host)
    if interface and (fault := _fault_of(ports_under(interface))):
        return f"The route to it leaves by {interface}, but {fault}"
    return None


def describe_change(local: Address) -> str | None:
    """What has gone wrong with a connection's local address or its port, if anything has."""
    if (interface := _interface_of(local)) is None:
        return f"{local.host} is no longer an address of this host"
    fault = _fault_of(ports_under(interface))
    return fault and fault.cause


def resolve_error(code: int, peer: tuple[str, int]) -> AddressError:
    """It raises nothing, since the service thread calls it."""
    action = f"reach {format_address(peer)}"
    try:
        check_descriptors(action)
        return errno_error(AddressError, code, action, _explain_unresolved(code, peer[0]))
    except VerbsError as error:
        return AddressError(str(error), errno=error.errno)


def _explain_unresolved(code: int, host: str) -> str:
    if fault := explain_fault_towards(host):
        return fault
    if code in (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENODATA):
        return "It does not answer ARP or neighbour discovery.\nCheck the address with ping(8)."
    if code == errno.ENETUNREACH:
        return f"This host has no route to it.\n{explain_usable_addresses()}"
    interface = _interface_towards(host)
    by = f", but by {interface}" if interface and not ports_under(interface) else ""
    return f"The route to it does not leave by an RDMA device{by}.\n{explain_usable_addresses()}"
