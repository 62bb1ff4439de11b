"""What a target serves, and within which limits. The test changes it while the target reads it."""

from __future__ import annotations

import collections
import dataclasses
import uuid
from collections.abc import Iterable
from pathlib import Path

from rdmapy._base.checks import BytesLike, byte_view, integer
from rdmapy.errors import ClosedError
from rdmapy.nvme.target.controller_ids import ControllerIds, shared_ids
from rdmapy.nvme.target.storage import Storage
from rdmapy.nvme.transport import PathOptions
from rdmapy.nvme.wire.connect import MAX_CONTROLLER_ID
from rdmapy.nvme.wire.discovery import DiscoveryEntry
from rdmapy.nvme.wire.nqn import DISCOVERY_NQN, check_nqn

MAX_NAMESPACES = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    inline_size: int
    max_transfer: int
    max_queue_depth: int
    max_io_queues: int
    max_connections: int
    first_controller_id: int

    def __post_init__(self) -> None:
        if integer("inline_size", self.inline_size, 0, 65536) % 16:
            raise ValueError(f"inline_size must be a multiple of 16, but is {self.inline_size}")
        if integer("max_transfer", self.max_transfer, 8192, 8 << 20) & self.max_transfer - 1:
            raise ValueError(f"max_transfer must be a power of two, but is {self.max_transfer}")
        integer("max_queue_depth", self.max_queue_depth, 2, 1024)
        integer("max_io_queues", self.max_io_queues, 1, 1024)
        integer("max_connections", self.max_connections, 1, 65536)
        integer("first_controller_id", self.first_controller_id, 1, MAX_CONTROLLER_ID)


@dataclasses.dataclass(slots=True)
class Usage:
    """Of a subsystem, for its SMART log."""

    errors: int = 0
    reads: int = 0
    writes: int = 0
    bytes_read: int = 0
    bytes_written: int = 0


@dataclasses.dataclass(slots=True)
class Namespace:
    """The inside of a `TargetNamespace`."""

    storage: Storage
    blocks: int
    block_size: int
    uuid: uuid.UUID
    usage: Usage


class TargetNamespace:
    """A namespace of a `Target`. `read` and `write` reach its blocks behind the hosts' backs.

    Attributes:
        subsystem: the NQN of its subsystem.
        nsid: its id there.
        size: its bytes.
        block_size: the bytes in a block.
        blocks: its blocks.
        path: its file, or None if it is in memory.
    """

    def __init__(
        self, subsystem: Subsystem, nsid: int, storage: Storage, block_size: int, path: Path | None
    ) -> None:
        self.subsystem, self.nsid, self.path = subsystem.nqn, nsid, path
        self.size, self.block_size = storage.size, block_size
        self.blocks = storage.size // block_size
        self._storage = storage
        # The same after a restart, or Linux would not take the namespace back. Another for other
        # contents, or Linux would keep its cache.
        place = str(path.resolve()) if path else ""
        identity = subsystem.nqn, nsid, subsystem.uses_of_nsid[nsid], block_size, place
        self._uuid = uuid.uuid5(uuid.NAMESPACE_URL, ascii(identity))
        self._core = Namespace(storage, self.blocks, block_size, self._uuid, subsystem.usage)

    def read(self, lba: int, *, blocks: int = 1) -> bytes:
        """What these blocks hold now."""
        length = self._check(lba, blocks) * self.block_size
        return bytes(self._storage.read(lba * self.block_size, length))

    def write(self, lba: int, data: BytesLike) -> None:
        """Replace whole blocks."""
        view = byte_view("data", data)
        blocks, rest = divmod(len(view), self.block_size)
        if rest:
            raise ValueError(f"data has {len(view)} bytes, not whole blocks of {self.block_size}")
        self._check(lba, blocks)
        self._storage.write(lba * self.block_size, view)

    def _check(self, lba: int, blocks: int) -> int:
        if self._storage.closed:
            raise ClosedError(f"the target of namespace {self.nsid} is closed")
        lba = integer("lba", lba, 0, self.blocks - 1)
        return integer("blocks", blocks, 0, self.blocks - lba, limit="the end of the namespace")

    def __repr__(self) -> str:
        shape = f"{self.blocks} blocks of {self.block_size} bytes in {self.path or 'memory'}"
        return f"<namespace {self.nsid} of {self.subsystem}: {shape}>"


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
        self.usage = Usage()
        self.hosts = check_hosts(allowed_hosts)
        # Each discovery service is a subsystem of its own, though all have one name.
        self.controller_ids = ControllerIds() if nqn == DISCOVERY_NQN else shared_ids(nqn)

    def admits(self, host_nqn: str) -> bool:
        hosts = self.hosts
        return hosts is None or host_nqn in hosts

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

    def find(self, nqn: str) -> Subsystem | None:
        return self.discovery if nqn == DISCOVERY_NQN else self.subsystems.get(nqn)
