"""A namespace, inside and as the test sees it."""

from __future__ import annotations

import dataclasses
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

from rdmapy._base.checks import BytesLike, byte_view, integer
from rdmapy.errors import ClosedError
from rdmapy.nvme.target.ports import check_group
from rdmapy.nvme.target.storage import Storage
from rdmapy.nvme.transport import insist
from rdmapy.nvme.wire.opcodes import LogPage

if TYPE_CHECKING:
    from rdmapy.nvme.target.catalog import Catalog, Subsystem, Usage

LARGEST_SIZE = 1 << 46


def check_size(size: int, block_size: int) -> int:
    size = integer("size", size, block_size, LARGEST_SIZE)
    if size % block_size:
        raise ValueError(f"size must be a multiple of {block_size} bytes, but is {size}")
    return size


@dataclasses.dataclass(eq=False, slots=True)
class Namespace:
    """The inside of a `TargetNamespace`.

    Attributes:
        guarded: its commands must pass `access.admit`. This is set before there is a reason, and
            never cleared, so it needs no lock.
    """

    nsid: int
    storage: Storage
    blocks: int
    block_size: int
    uuid: uuid.UUID
    usage: Usage
    ana_group: int
    guarded: bool = False


class TargetNamespace:
    """A namespace of a `Target`. `read` and `write` reach its blocks behind the hosts' backs.

    Attributes:
        subsystem: the NQN of its subsystem.
        nsid: its id there.
        path: its file, or None if it is in memory.
        uuid: its UUID, whose bytes are its NGUID too. It is the same on every port.
    """

    def __init__(
        self, catalog: Catalog, subsystem: Subsystem, core: Namespace, path: Path | None
    ) -> None:
        self.subsystem, self.nsid, self.path, self.uuid = subsystem.nqn, core.nsid, path, core.uuid
        self._catalog, self._parent, self._core = catalog, subsystem, core

    @property
    def size(self) -> int:
        """Its bytes."""
        return self.blocks * self.block_size

    @property
    def block_size(self) -> int:
        """The bytes in a block."""
        return self._core.block_size

    @property
    def blocks(self) -> int:
        """Its blocks."""
        return self._core.blocks

    @property
    def ana_group(self) -> int:
        """The id of its ANA group."""
        return self._core.ana_group

    def read(self, lba: int, *, blocks: int = 1) -> bytes:
        """What these blocks hold now."""
        length = self._check(lba, blocks) * self.block_size
        return bytes(self._core.storage.read(lba * self.block_size, length))

    def write(self, lba: int, data: BytesLike) -> None:
        """Replace whole blocks."""
        view = byte_view("data", data)
        blocks, rest = divmod(len(view), self.block_size)
        if rest:
            raise ValueError(f"data has {len(view)} bytes, not whole blocks of {self.block_size}")
        self._check(lba, blocks)
        self._core.storage.write(lba * self.block_size, view)

    def resize(self, size: int) -> None:
        """Serve `size` bytes from now on. Connected hosts are told.

        Memory beyond the new end is lost. A file is extended if need be, but never truncated.
        """
        core, old = self._core, self.size
        self._check(0, 0)
        size = check_size(size, self.block_size)
        core.storage.extend(size)

        def change() -> None:
            core.blocks = size // core.block_size
            if self.path is None and size < old:
                core.storage.zero(size, old - size)
            self._catalog.announce_namespace(self._parent, core.nsid)

        if size != old:
            insist(change)

    def set_ana_group(self, group: int) -> None:
        """Move it to another ANA group. Connected hosts are told."""
        core, parent, groups = self._core, self._parent, (self.ana_group, check_group(group))
        self._check(0, 0)

        def change() -> None:
            core.ana_group = groups[1]
            parent.group_changes.update(groups)
            self._catalog.announce(LogPage.ANA, lambda each: each.subsystem is parent)

        if groups[0] != groups[1]:
            insist(change)

    def _check(self, lba: int, blocks: int) -> int:
        if self._core.storage.closed:
            raise ClosedError(f"the target of namespace {self.nsid} is closed")
        lba = integer("lba", lba, 0, self.blocks - 1)
        return integer("blocks", blocks, 0, self.blocks - lba, limit="the end of the namespace")

    def __repr__(self) -> str:
        shape = f"{self.blocks} blocks of {self.block_size} bytes in {self.path or 'memory'}"
        return f"<namespace {self.nsid} of {self.subsystem}: {shape}>"
