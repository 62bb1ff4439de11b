"""From what a caller names as a destination to an address handle, remembered for the next time."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import time
from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address
from typing import TypeAlias, TypeVar

from rdmapy._base.checks import integer
from rdmapy._base.core import core_of
from rdmapy._base.waiting import Exchange, Signal
from rdmapy.cm import sockaddr
from rdmapy.cm.mailbox import resolve_host
from rdmapy.cm.path_options import PathOptions
from rdmapy.errors import AddressError, TimedOut
from rdmapy.gsi import path_query
from rdmapy.gsi.records import GSI_QKEY, GSI_QP, Message
from rdmapy.mad import Mad
from rdmapy.verbs.address_handle import AddressHandle, Destination
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.enums import LinkLayer, Opcode
from rdmapy.verbs.handle import Handle, handle_of, insist, quiet
from rdmapy.verbs.path import Path, as_gid
from rdmapy.verbs.port import Gid, Port
from rdmapy.verbs.requests import datagram_operands

_T = TypeVar("_T")

Address: TypeAlias = str | IPv4Address | IPv6Address | Gid | int | Path
Ask: TypeAlias = Callable[[Path, Mad, float], Exchange[Message]]

_REMEMBERED = 1024
_LAST_UNICAST_LID = 0xBFFF
_LAST_QP = 0xFFFFFE


@dataclasses.dataclass(frozen=True, slots=True)
class Route:
    """A destination, encoded once for all the sends to it."""

    address_handle: AddressHandle  # which would close if it were dropped
    handle: Handle
    options: tuple[int, ...]


def describe(address: Address) -> str:
    return f"LID {address}" if isinstance(address, int) else str(address)


def direct_path(address: Address, port: Port) -> Path | None:
    """None for a host that the CM has to resolve."""
    if isinstance(address, Path):
        return address
    if isinstance(address, int):
        return Path(lid=integer("a LID", address, 1, _LAST_UNICAST_LID))
    if isinstance(address, Gid):
        return Path(gid=address.address)
    parsed = sockaddr.parse(str(address), 0)
    if parsed is None or parsed.ip.version == 4 or parsed.zone:
        return None
    # As an IP address a link-local one would need its zone, so without one it is a GID.
    on_the_subnet = port.link_layer == LinkLayer.INFINIBAND and any(
        gid.address.packed[:8] == parsed.ip.packed[:8] for gid in port.gids
    )
    return Path(gid=parsed.ip) if parsed.ip.is_link_local or on_the_subnet else None


class AddressBook:
    """Takes no lock. Forgetting an entry only drops it, as another thread may be about to send."""

    def __init__(self, pd: ProtectionDomain, port: int, qkey: int, traffic_class: int) -> None:
        self._pd, self._port, self._qkey = pd, port, qkey
        self._traffic_class = traffic_class
        self._known: dict[tuple[Address, int], Route] = {}
        self._resolving: set[tuple[Address, int]] = set()
        self._resolved = Signal()
        self._awaited: list[Signal] = []

    def forget(self, address: Address, qp_number: int) -> None:
        self._known.pop((address, qp_number), None)

    def forget_all(self) -> None:
        self._known.clear()

    def close(self) -> None:
        """After the domain has been closed."""
        self.forget_all()
        for signal in self._awaited[:]:
            signal.notify()

    def known(self, address: Address, qp_number: int) -> Route | None:
        if type(address) is str and type(qp_number) is int and 0 < qp_number <= _LAST_QP:
            return self._known.get((address, qp_number))
        if not isinstance(address, Address) or isinstance(address, bool):
            raise TypeError(
                "the destination must be a host, an IP address, a GID, a LID or a Path, "
                f"not {type(address).__name__}"
            )
        return self._known.get((address, integer("qp_number", qp_number, 1, _LAST_QP)))

    def resolve(
        self, address: Address, qp_number: int, ask: Ask, deadline: float
    ) -> Exchange[Route]:
        """`ask` makes a request, for when the subnet administrator is needed."""
        if qp_number == GSI_QP and self._qkey != GSI_QKEY:
            raise ValueError(
                f"queue pair 1 takes only Q_Key {GSI_QKEY:#x}, and this port has {self._qkey:#x}. "
                "Give the qp_number of a peer that has the same Q_Key."
            )
        return self._until_closed(self._resolve_once(address, qp_number, ask, deadline))

    def _until_closed(self, exchange: Exchange[_T]) -> Exchange[_T]:
        with contextlib.closing(exchange):
            while True:
                try:
                    signal, deadline = next(exchange)
                except StopIteration as finished:
                    result: _T = finished.value
                    return result
                try:
                    self._awaited.append(signal)
                    handle_of(self._pd).check_open()
                    yield signal, deadline
                finally:
                    self._awaited.remove(signal)

    def _resolve_once(
        self, address: Address, qp_number: int, ask: Ask, deadline: float
    ) -> Exchange[Route]:
        key = (address, qp_number)
        while key in self._resolving:
            if time.monotonic() >= deadline:
                raise TimedOut(f"{describe(address)} did not resolve in time")
            yield self._resolved, deadline
        if key in self._known:
            return self._known[key]
        try:
            self._resolving.add(key)
            path = yield from self._find_path(address, ask, deadline)
            if path.port not in (None, self._port):
                raise ValueError(f"the path starts at port {path.port}, not at port {self._port}")
            marking = path.traffic_class or self._traffic_class
            path = dataclasses.replace(path, port=self._port, traffic_class=marking)
            handle = quiet(self._pd.create_address_handle(path))
            if len(self._known) >= _REMEMBERED:
                self.forget_all()
            # Hardware puts the queue pair's own Q_Key in place of a controlled one: the same.
            operands = datagram_operands(Destination(handle, qp_number, self._qkey))
            route = self._known[key] = Route(
                handle, handle_of(handle), (Opcode.SEND, 0, 0, *operands)
            )
            return route
        finally:
            insist(self._stop_resolving, key)

    def _stop_resolving(self, key: tuple[Address, int]) -> None:
        self._resolving.discard(key)
        self._resolved.notify()

    def _find_path(self, address: Address, ask: Ask, deadline: float) -> Exchange[Path]:
        device = self._pd.device
        port = core_of(device).port(self._port)
        path = direct_path(address, port)
        if path is None:
            return (yield from self._ask_the_cm(str(address), deadline))
        if port.link_layer != LinkLayer.INFINIBAND or path.lid or path.gid is None:
            return path
        if self._qkey != GSI_QKEY:
            raise ValueError(
                "on InfiniBand only a port with the GSI Q_Key can look up a GID; give the LID too"
            )
        gid = as_gid("gid", path.gid)
        own_gid = port.gids[0].address if core_of(device).needs_gids(port.number) else None
        administrator = path_query.administrator(device.name, port.number, own_gid)
        question = path_query.query(port.gids[0].address, gid)
        return path_query.path_in((yield from ask(administrator, question, deadline)).mad, gid)

    def _ask_the_cm(self, host: str, deadline: float) -> Exchange[Path]:
        options = PathOptions(self._traffic_class or None)
        mailbox = yield from resolve_host(host, 0, None, deadline, datagram=True, options=options)
        with contextlib.closing(mailbox):
            path, name = mailbox.id.path, mailbox.core.device_name
        if (name, path.port) != (self._pd.device.name, self._port):
            raise AddressError(
                f"the route to {host} leaves by port {path.port} of {name}, not by port "
                f"{self._port} of {self._pd.device.name}. Open the GsiPort there, or pass a Path.",
                errno=errno.ENETUNREACH,
            )
        return path
