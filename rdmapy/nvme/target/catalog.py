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
from rdmapy.errors import ClosedError
from rdmapy.nvme.target.controller_ids import ControllerIds, shared_ids
from rdmapy.nvme.target.namespace import COMMON_FORMATS, Namespace, TargetNamespace
from rdmapy.nvme.target.ports import Port
from rdmapy.nvme.target.runner import Runner
from rdmapy.nvme.target.storage import MemoryStorage, Storage
from rdmapy.nvme.transport import PathOptions, insist
from rdmapy.nvme.wire.connect import MAX_CONTROLLER_ID
from rdmapy.nvme.wire.discovery import DiscoveryEntry
from rdmapy.nvme.wire.identify import LBAFormat
from rdmapy.nvme.wire.nqn import DISCOVERY_NQN, check_nqn
from rdmapy.nvme.wire.opcodes import LogPage

if TYPE_CHECKING:
    from rdmapy.nvme.target.authentication import Credentials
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
    power_cuts: int = 0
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
        self,
        nsid: int,
        medium: Storage,
        form: LBAFormat,
        protection: int,
        ana_group: int,
        path: Path | None,
    ) -> Namespace:
        block_size = 1 << form.lbads
        # The same after a restart, or Linux would not take the namespace back. Another for other
        # contents, or Linux would keep its cache.
        place = str(path.resolve()) if path else ""
        identity = self.nqn, nsid, self.uses_of_nsid[nsid], block_size, place
        # A file stays a plain image.
        others = (each for each in COMMON_FORMATS if each != form and not (path and each.ms))
        return Namespace(
            nsid=nsid,
            medium=medium,
            storage=medium,
            blocks=medium.size // (block_size + form.ms),
            block_size=block_size,
            metadata=form.ms,
            protection=protection,
            formats=(form, *others),
            uuid=uuid.uuid5(uuid.NAMESPACE_URL, ascii(identity)),
            usage=self.usage,
            ana_group=ana_group,
            guarded=bool(form.ms),
        )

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
        self.credentials: dict[str, Credentials] = {}  # by host NQN
        self.write_cache: int | None = None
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
        for namespace in self.namespaces():
            namespace.guarded = True

    def namespaces(self) -> list[Namespace]:
        subsystems = list(self.subsystems.values())
        return [each for parent in subsystems for each in list(parent.namespaces.values())]

    def set_write_cache(self, size: int) -> None:
        self.write_cache = size
        for namespace in self.namespaces():
            namespace.set_cache(size)

    def lose_power(self) -> int:
        """Returns the number of blocks that have lost a write."""
        namespaces = self.namespaces()
        for subsystem in list(self.subsystems.values()):
            subsystem.usage.power_cuts += 1
        for namespace in namespaces:
            namespace.reservations.lose_power()
        return sum(cache.lose() for each in namespaces if (cache := each.cache) is not None)

    def add_namespace(
        self, subsystem: Subsystem, core: Namespace, path: Path | None
    ) -> TargetNamespace:
        namespace, nsid = TargetNamespace(self, subsystem, core, path), core.nsid
        uses = subsystem.uses_of_nsid[nsid] + 1
        core.set_cache(self.write_cache)

        def add() -> None:
            subsystem.uses_of_nsid[nsid] = uses
            if self._guards_all:
                core.guarded = True
            subsystem.namespaces[nsid], subsystem.public[nsid] = core, namespace
            subsystem.group_changes[core.ana_group] += 1
            if core.attached:
                self.announce_namespace(subsystem, nsid)

        insist(add)
        return namespace

    def remove_namespace(self, subsystem: Subsystem, namespace: Namespace) -> None:
        def remove() -> None:
            # A write may be under way, so its storage closes when the last user drops it.
            subsystem.namespaces.pop(namespace.nsid, None)
            subsystem.public.pop(namespace.nsid, None)
            subsystem.group_changes[namespace.ana_group] += 1
            self.announce_namespace(subsystem, namespace.nsid)

        insist(remove)

    def resize_namespace(self, subsystem: Subsystem, namespace: Namespace, blocks: int) -> None:
        old_end, end = namespace.blocks * namespace.stride, blocks * namespace.stride
        namespace.medium.extend(end)

        def resize() -> None:
            namespace.blocks = blocks
            if end < old_end and isinstance(namespace.medium, MemoryStorage):
                namespace.medium.zero(end, old_end - end)
                if (cache := namespace.cache) is not None:
                    cache.forget(end, old_end - end)
            self.announce_namespace(subsystem, namespace.nsid)

        if end != old_end:
            insist(resize)

    def announce(self, page: LogPage, concerns: Callable[[Controller], object]) -> None:
        """Tell the controllers that it `concerns` that this log has changed."""
        self.tell_controllers(lambda each: each.announce(page) if concerns(each) else None)

    def announce_namespace(self, subsystem: Subsystem, nsid: int) -> None:
        self.tell_controllers(
            lambda each: each.announce_namespace(nsid) if each.subsystem is subsystem else None
        )

    def announce_discovery(self) -> None:
        self.generation += 1
        self.announce(LogPage.DISCOVERY, lambda each: each.is_discovery)

    def tell_controllers(self, visit: Callable[[Controller], object]) -> None:
        self.runner.tell(lambda server: [visit(each) for each in list(server.controllers.values())])
