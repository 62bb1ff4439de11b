"""A target's ports: the paths to its subsystems, each with its own ANA states."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

from rdmapy._base.checks import instance, integer, unsigned
from rdmapy._base.text import format_address
from rdmapy.nvme.transport import insist
from rdmapy.nvme.wire.ana import ANAState
from rdmapy.nvme.wire.opcodes import LogPage

if TYPE_CHECKING:
    from rdmapy.nvme.target.catalog import Catalog

MAX_PORTS = 256
ANA_GROUPS = 32


def check_group(group: int, name: str = "group") -> int:
    return integer(name, group, 1, ANA_GROUPS)


class GroupState(NamedTuple):
    state: ANAState
    changes: int


@dataclasses.dataclass(eq=False)
class Port:
    """The inside of a `TargetPort`.

    Attributes:
        up: it is to listen whenever the target runs.
        numeric_address: what `address` stood for when it last began to listen.
        groups: by ANA group id.
    """

    id: int
    address: str
    number: int
    up: bool = True
    numeric_address: str = ""
    groups: dict[int, GroupState] = dataclasses.field(
        default_factory=lambda: dict.fromkeys(
            range(1, ANA_GROUPS + 1), GroupState(ANAState.OPTIMIZED, 0)
        )
    )


class TargetPort:
    """One place where a `Target` listens. Every port leads to all of the target's subsystems."""

    def __init__(self, catalog: Catalog, number: int, address: str, port: int) -> None:
        if not instance("address", address, str):
            raise ValueError("address is empty; name the local address to listen on")
        self._catalog = catalog
        self._core = Port(number, address, unsigned("port", port, 16))

    @property
    def id(self) -> int:
        """Its port id in the discovery log and in the records, from 1."""
        return self._core.id

    @property
    def address(self) -> str:
        """The local address, as given. An interface or a device becomes its address at `start`."""
        return self._core.address

    @property
    def port(self) -> int:
        """The network port: as given, or the one that was picked when it first listened."""
        return self._core.number

    @property
    def connections(self) -> int:
        """How many connections it has now. Each queue is one."""
        return sum(len(server.links(self._core)) for server in self._catalog.runner.servers[:])

    def start(self) -> None:
        """Listen again after `stop`: now, or else when the target starts.

        Raises:
            AddressError: the port is in use, or no RDMA device serves the address.
        """
        self._switch(up=True)

    def stop(self) -> None:
        """Stop listening, drop its connections and leave the discovery log, until `start`."""
        self._switch(up=False)

    def _switch(self, *, up: bool) -> None:
        self._catalog.check_open()
        self._core.up = up
        self._catalog.runner.ask(lambda server: server.update_port(self._core))

    def disconnect(self) -> None:
        """Drop its connections, and go on listening."""
        self._catalog.check_open()
        for server in self._catalog.runner.servers[:]:
            server.disconnect("the test said so", self._core)

    def ana_state(self, *, group: int = 1) -> ANAState:
        """The state of an ANA group through this port. Each begins optimized."""
        return self._core.groups[check_group(group)].state

    def set_ana_state(self, state: ANAState, *, group: int = 1, notify: bool = True) -> None:
        """Change that state, for every command from now on.

        Without `notify` no event is sent, so hosts find out when a command is refused.
        """
        catalog, port, group = self._catalog, self._core, check_group(group)
        catalog.check_open()
        if not catalog.limits.ana:
            raise ValueError("this target was made with ana=False")
        state = ANAState(unsigned("state", state, 4))
        if state.name not in ANAState.__members__:
            raise ValueError(f"state must be one of {', '.join(ANAState.__members__)}, not {state}")
        old = port.groups[group]

        def change() -> None:
            catalog.guard_namespaces()
            port.groups[group] = GroupState(state, old.changes + 1)
            if notify:
                catalog.announce(
                    LogPage.ANA, lambda each: each.port is port and group in each.ana_groups()
                )

        if state != old.state:
            insist(change)

    def __repr__(self) -> str:
        where = format_address((self.address, self.port))
        return f"<{'' if self._core.up else 'stopped '}port {self.id} of an NVMe target: {where}>"
