"""Which of this host's addresses can do RDMA, and words for those that cannot."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator

from rdmapy._host import explain_no_cm, explain_no_device
from rdmapy._native import Pointer, error_number, ffi, lib
from rdmapy._text import format_address
from rdmapy.cm.sockaddr import Address, interface_addresses
from rdmapy.errors import AddressError, RdmaUnavailable
from rdmapy.verbs.device import list_devices
from rdmapy.verbs.enums import PortState
from rdmapy.verbs.port import query_attributes


def create_event_channel() -> Pointer:
    channel = lib.rdma_create_event_channel()
    if not channel:
        code = error_number(-1)
        raise RdmaUnavailable(explain_no_cm(code) if list_devices() else explain_no_device())
    return channel


@contextlib.contextmanager
def _scratch_id(channel: Pointer) -> Iterator[Pointer]:
    made = ffi.new("struct rdma_cm_id **")
    if lib.rdma_create_id(channel, made, ffi.NULL, lib.RDMA_PS_TCP):
        raise RdmaUnavailable(explain_no_cm(error_number(-1)))
    try:
        yield made[0]
    finally:
        lib.rdma_destroy_id(made[0])


def _is_served(channel: Pointer, address: Address) -> bool:
    # Binding is the one test that holds for RoCE, IP over InfiniBand and iWARP alike.
    with _scratch_id(channel) as scratch:
        if lib.rdma_bind_addr(scratch, address.to_native()) or not scratch.verbs:
            return False
        return bool(query_attributes(scratch.verbs, scratch.port_num).state == PortState.ACTIVE)


def local_addresses() -> list[str]:
    """The IP addresses of this host that an active RDMA port serves.

    IPv4 comes first, and link-local addresses last, with their zone.

    Raises:
        RdmaUnavailable: this host cannot do RDMA.
    """
    channel = create_event_channel()
    try:
        served = [
            a for a in interface_addresses() if not a.ip.is_loopback and _is_served(channel, a)
        ]
    finally:
        lib.rdma_destroy_event_channel(channel)
    served.sort(key=lambda address: (address.ip.is_link_local, address.ip.version))
    return list(dict.fromkeys(address.host for address in served))


def _usable() -> str:
    if served := local_addresses():
        return f"This host's RDMA addresses are: {', '.join(served)}."
    return (
        "No address of this host, in this network namespace, is on an active RDMA port. "
        "`rdmapy doctor` says why."
    )


def check_usable(address: Address, action: str, *, wildcard_ok: bool) -> None:
    """Refuse addresses that the kernel would accept and then fail on without saying why."""
    ip = address.ip
    if ip.is_loopback or (ip.is_unspecified and not wildcard_ok):
        raise AddressError(
            f"cannot {action}: no RDMA device serves {ip}.\n{_usable()}", errno=errno.ENODEV
        )
    if ip.version == 6 and ip.is_link_local and not address.zone:
        raise AddressError(
            f"cannot {action}: a link-local address needs its zone, as in {ip}%INTERFACE.\n"
            + _usable(),
            errno=errno.EINVAL,
        )


def bind_error(code: int, address: Address, action: str) -> AddressError:
    if code == errno.EADDRINUSE:
        advice = "Another RDMA program has that port; `rdma resource show cm_id` lists them."
    elif code == errno.EACCES:
        advice = "Ports below 1024 need CAP_NET_BIND_SERVICE."
    elif address.ip in (local.ip for local in interface_addresses()):
        advice = f"No RDMA device serves {address.host}.\n{_usable()}"
    else:
        advice = f"{address.host} is not an address of this host.\n{_usable()}"
    return AddressError.from_errno(code, action, advice)


def resolve_error(code: int, peer: tuple[str, int]) -> AddressError:
    if code in (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENODATA):
        advice = "It does not answer ARP or neighbour discovery; try ping(8)."
    elif code == errno.ENETUNREACH:
        advice = f"This host has no route to it.\n{_usable()}"
    else:
        advice = f"The route to it does not leave by an RDMA device.\n{_usable()}"
    return AddressError.from_errno(code, f"reach {format_address(peer)}", advice)
