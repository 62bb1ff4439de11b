"""A namespace, inside and as the test sees it."""

from __future__ import annotations

import dataclasses
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

from rdmapy._base.checks import BytesLike, byte_view, integer
from rdmapy.errors import ClosedError
from rdmapy.nvme.target.ports import check_group
from rdmapy.nvme.target.protection import inverted, split
from rdmapy.nvme.target.reservation_state import Reservations
from rdmapy.nvme.target.storage import Storage
from rdmapy.nvme.target.task import Refusal
from rdmapy.nvme.target.write_cache import WriteCache
from rdmapy.nvme.transport import insist
from rdmapy.nvme.wire.identify import LBAFormat
from rdmapy.nvme.wire.opcodes import LogPage
from rdmapy.nvme.wire.status import Status

if TYPE_CHECKING:
    from rdmapy.nvme.target.catalog import Catalog, Subsystem, Usage

LARGEST_SIZE = 1 << 46
COMMON_FORMATS = tuple(LBAFormat(lbads=lbads, ms=ms) for ms in (0, 8) for lbads in (9, 12))


def lba_format(block_size: int, metadata: int) -> LBAFormat:
    return LBAFormat(lbads=block_size.bit_length() - 1, ms=metadata)


def check_size(size: int, block_size: int) -> int:
    size = integer("size", size, block_size, LARGEST_SIZE)
    if size % block_size:
        raise ValueError(f"size must be a multiple of {block_size} bytes, but is {size}")
    return size


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class Namespace:
    """The inside of a `TargetNamespace`.

    Attributes:
        storage: where commands go: `medium`, or the `cache` in front of it.
        metadata: the bytes that follow each block. `protection` is their type, or 0.
        formats: those that a Format may choose from.
        of_a_host: it was made by Namespace Management.
        attached: to some controllers, that is, to all but those in `hidden_from`.
        guarded: its commands must pass `access.admit`. This is set before there is a reason, and
            never cleared, so it needs no lock.
    """

    nsid: int
    medium: Storage
    storage: Storage | WriteCache
    blocks: int
    block_size: int
    metadata: int
    protection: int
    formats: tuple[LBAFormat, ...]
    uuid: uuid.UUID
    usage: Usage
    ana_group: int
    guarded: bool
    of_a_host: bool = False
    shared: bool = True
    attached: bool = True
    hidden_from: set[int] = dataclasses.field(default_factory=set)
    reservations: Reservations = dataclasses.field(default_factory=Reservations)

    @property
    def size(self) -> int:
        return self.blocks * self.block_size

    @property
    def stride(self) -> int:
        """From one block to the next in the storage."""
        return self.block_size + self.metadata

    @property
    def cache(self) -> WriteCache | None:
        storage = self.storage
        return storage if isinstance(storage, WriteCache) else None

    def set_cache(self, size: int | None) -> None:
        """What an earlier cache held counts as flushed."""
        capacity = (size or 0) // self.block_size
        self.storage = WriteCache(self.medium, self.stride, capacity) if capacity else self.medium

    def format(self, form: LBAFormat, protection: int) -> None:
        """Erase it. The caller gives it a cache for the new blocks."""
        blocks, block_size = self.size >> form.lbads, 1 << form.lbads
        end = blocks * (block_size + form.ms)
        self.medium.extend(end)
        self.medium.zero(0, max(end, self.blocks * self.stride))
        self.medium.flush()
        self.guarded = True
        self.blocks, self.block_size = blocks, block_size
        self.metadata, self.protection = form.ms, protection

    def check_range(self, lba: int, blocks: int) -> None:
        if lba + blocks > self.blocks:
            raise Refusal(Status.LBA_OUT_OF_RANGE)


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
        """Its bytes, without metadata."""
        return self._core.size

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

    @property
    def protection(self) -> int:
        """The type of its protection information, from 1 to 3, or 0 for none."""
        return self._core.protection

    def read(self, lba: int, *, blocks: int = 1) -> bytes:
        """What these blocks hold now, without their metadata."""
        stored = self._stored(lba, blocks)
        if not self._core.metadata:
            return stored
        return b"".join(block.data for block in split(stored, self.block_size))

    def read_metadata(self, lba: int, *, blocks: int = 1) -> bytes:
        """The 8 bytes that follow each of these blocks, or nothing if it has no metadata."""
        stored = self._stored(lba, blocks)
        found = inverted(split(stored, self.block_size)) if self._core.metadata else []
        return b"".join(block.metadata for block in found)

    def write(self, lba: int, data: BytesLike) -> None:
        """Replace whole blocks, safe from a power cut. Their metadata stays as it was."""
        core, view, size = self._core, byte_view("data", data), self.block_size
        blocks, rest = divmod(len(view), size)
        if rest:
            raise ValueError(f"data has {len(view)} bytes, not whole blocks of {size}")
        self._check(lba, blocks)
        if (cache := core.cache) is not None:
            cache.forget(lba * core.stride, blocks * core.stride)
        if not core.metadata:
            core.medium.write(lba * size, view)
            return
        for index in range(blocks):
            core.medium.write((lba + index) * core.stride, view[index * size :][:size])

    def _stored(self, lba: int, blocks: int) -> bytes:
        length = self._check(lba, blocks) * self._core.stride
        return bytes(self._core.medium.read(lba * self._core.stride, length))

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
        if self._core.medium.closed:
            raise ClosedError(f"the target of namespace {self.nsid} is closed")
        lba = integer("lba", lba, 0, self.blocks - 1)
        return integer("blocks", blocks, 0, self.blocks - lba, limit="the end of the namespace")

    def __repr__(self) -> str:
        shape = f"{self.blocks} blocks of {self.block_size} bytes in {self.path or 'memory'}"
        return f"<namespace {self.nsid} of {self.subsystem}: {shape}>"
