"""What a target serves, and within which limits. The test changes it while the target reads it."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rdmapy._base.checks import integer
from rdmapy._base.core import core_of
from rdmapy.errors import ClosedError
from rdmapy.nvme.target.controller_ids import ControllerIds, shared_ids
from rdmapy.nvme.target.namespace import Namespace, TargetNamespace
from rdmapy.nvme.target.ports import Port
from rdmapy.nvme.target.runner import Runner
from rdmapy.nvme.target.storage import Storage
from rdmapy.nvme.transport import PathOptions, insist
from rdmapy.nvme.wire.connect import MAX_CONTROLLER_ID
from rdmapy.nvme.wire.discovery import DiscoveryEntry
from rdmapy.nvme.wire.nqn import DISCOVERY_NQN, check_nqn
from rdmapy.nvme.wire.opcodes import LogPage

if TYPE_CHECKING:
    from rdmapy.nvme.target.controller import Controller

MAX_NAMESPACES = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    inline_size: int
    max_transfer: int
    max_queue_depth: int
    max_io_queues: int
    max_connections: int
    first_controller_id: int
    ana: bool
    ana_transition_time: int

    def __post_init__(self) -> None:
        if integer("inline_size", self.inline_size, 0, 65536) % 16:
            raise ValueError(f"inline_size must be a multiple of 16, but is {self.inline_size}")
        if integer("max_transfer", self.max_transfer, 8192, 8 << 20) & self.max_transfer - 1:
            raise ValueError(f"max_transfer must be a power of two, but is {self.max_transfer}")
        integer("max_queue_depth", self.max_queue_depth, 2, 1024)
        integer("max_io_queues", self.max_io_queues, 1, 1024)
        integer("max_connections", self.max_connections, 1, 65536)
        integer("first_controller_id", self.first_controller_id, 1, MAX_CONTROLLER_ID)
        integer("ana_transition_time", self.ana_transition_time, 1, 255)


@dataclasses.dataclass(slots=True)
class Usage:
    """Of a subsystem, for its SMART log."""

    errors: int = 0
    reads: int = 0
    writes: int = 0
    bytes_read: int = 0
    bytes_written: int = 0


def check_hosts(hosts: Iterable[str] | None) -> set[str] | None:
    if isinstance(hosts, str):
        raise TypeError("the allowed hosts must be a list of NQNs, not a single one")
    return None if hosts is None else {check_nqn(host, what="a host NQN") for host in hosts}


class Subsystem:
    def __init__(self, nqn: str, allowed_hosts: Iterable[str] | None) -> None:
        self.nqn = check_nqn(nqn, what="the subsystem NQN")
        self.namespaces: dict[int, Namespace] = {}
        self.public: dict[int, TargetNamespace] = {}  # the same, as the test sees them
        self.uses_of_nsid: collections.Counter[int] = collections.Counter()
        # How often each ANA group has gained or lost a namespace.
        self.group_changes: collections.Counter[int] = collections.Counter()
        self.usage = Usage()
        self.hosts = check_hosts(allowed_hosts)
        # Each discovery service is a subsystem of its own, though all have one name.
        self.controller_ids = ControllerIds() if nqn == DISCOVERY_NQN else shared_ids(nqn)

    def admits(self, host_nqn: str) -> bool:
        hosts = self.hosts
        return hosts is None or host_nqn in hosts

    def free_nsid(self) -> int | None:
        nsid = next(number for number in itertools.count(1) if number not in self.namespaces)
        return nsid if nsid <= MAX_NAMESPACES else None

    def new_namespace(
        self, nsid: int, storage: Storage, block_size: int, ana_group: int, path: Path | None
    ) -> Namespace:
        # The same after a restart, or Linux would not take the namespace back. Another for other
        # contents, or Linux would keep its cache.
        place = str(path.resolve()) if path else ""
        identity = self.nqn, nsid, self.uses_of_nsid[nsid], block_size, place
        name = uuid.uuid5(uuid.NAMESPACE_URL, ascii(identity))
        blocks = storage.size // block_size
        return Namespace(nsid, storage, blocks, block_size, name, self.usage, ana_group)

    def flush(self) -> None:
        for namespace in list(self.namespaces.values()):
            namespace.storage.flush()


class Catalog:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.path_options = PathOptions()
        self.discovery = Subsystem(DISCOVERY_NQN, None)
        self.subsystems: dict[str, Subsystem] = {}
        self.referrals: list[DiscoveryEntry] = []
        self.generation = 0  # of the discovery log
        self.ports: list[Port] = []
        self.runner = Runner()
        self.closed = False
        self._guards_all = False

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError("the NVMe target is closed")

    def find(self, nqn: str) -> Subsystem | None:
        return self.discovery if nqn == DISCOVERY_NQN else self.subsystems.get(nqn)

    def guard_namespaces(self) -> None:
        """Those of today and those to come."""
        self._guards_all = True
        for subsystem in list(self.subsystems.values()):
            for namespace in list(subsystem.namespaces.values()):
                namespace.guarded = True

    def add_namespace(
        self, subsystem: Subsystem, core: Namespace, path: Path | None
    ) -> TargetNamespace:
        namespace, nsid = TargetNamespace(self, subsystem, core, path), core.nsid
        uses = subsystem.uses_of_nsid[nsid] + 1

        def add() -> None:
            subsystem.uses_of_nsid[nsid] = uses
            if self._guards_all:
                core.guarded = True
            subsystem.namespaces[nsid], subsystem.public[nsid] = core, namespace
            subsystem.group_changes[core.ana_group] += 1
            self.announce_namespace(subsystem, nsid)

        insist(add)
        return namespace

    def remove_namespace(self, subsystem: Subsystem, namespace: TargetNamespace) -> None:
        def remove() -> None:
            # A write may be under way, so its storage closes when the last user drops it.
            subsystem.namespaces.pop(namespace.nsid, None)
            subsystem.public.pop(namespace.nsid, None)
            subsystem.group_changes[core_of(namespace).ana_group] += 1
            self.announce_namespace(subsystem, namespace.nsid)

        insist(remove)

    def announce(self, page: LogPage, concerns: Callable[[Controller], object]) -> None:
        """Tell the controllers that it `concerns` that this log has changed."""
        self._tell_controllers(lambda each: each.announce(page) if concerns(each) else None)

    def announce_namespace(self, subsystem: Subsystem, nsid: int) -> None:
        self._tell_controllers(
            lambda each: each.announce_namespace(nsid) if each.subsystem is subsystem else None
        )

    def announce_discovery(self) -> None:
        self.generation += 1
        self.announce(LogPage.DISCOVERY, lambda each: each.is_discovery)

    def _tell_controllers(self, visit: Callable[[Controller], object]) -> None:
        self.runner.tell(lambda server: [visit(each) for each in list(server.controllers.values())])
