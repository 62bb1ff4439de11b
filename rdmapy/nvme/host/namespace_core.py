"""The inside of a namespace: from blocks and memory to the commands that move them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from rdmapy._base.checks import BytesLike, byte_view, integer
from rdmapy._base.waiting import Exchange
from rdmapy.errors import ProtocolError
from rdmapy.nvme.host.association import LONGEST_COPY, ControllerCore
from rdmapy.nvme.host.queue_core import QueueCore
from rdmapy.nvme.transport import Buffer
from rdmapy.nvme.transport.capsule import (
    IN_CAPSULE,
    IN_PLACE,
    INBOUND,
    INVALIDATE,
    Capsule,
    can_be_copied,
    is_writable,
)
from rdmapy.nvme.wire import admin, nvm
from rdmapy.nvme.wire.identify import IDENTIFY_SIZE, NamespaceInfo, format_in_use
from rdmapy.nvme.wire.opcodes import IdentifyType

_METADATA_IN_BLOCK = 1 << 4  # of FLBAS

Memory = memoryview | Buffer


class NamespaceCore:
    """`read`, `write`, `forced_write` and `compare` are those commands, but for their blocks."""

    def __init__(self, controller: ControllerCore, nsid: int, info: NamespaceInfo) -> None:
        self.controller, self.nsid, self.info = controller, nsid, info
        layout = format_in_use(info)
        self.block_size = 1 << layout.lbads
        if info.flbas & _METADATA_IN_BLOCK:
            self.block_size += layout.ms
        self.blocks = info.nsze
        self._turns = itertools.count()
        self._identified_on = association = controller.current()
        if self.block_size > association.max_transfer:
            raise ProtocolError(
                f"namespace {nsid} has blocks of {self.block_size} bytes, but the controller "
                f"moves at most {association.max_transfer} at once"
            )
        self.read = nvm.read(nsid, 0, 1).pack()
        self.write = nvm.write(nsid, 0, 1).pack()
        self.forced_write = nvm.write(nsid, 0, 1, force_unit_access=True).pack()
        self.compare = nvm.compare(nsid, 0, 1).pack()

    @property
    def most_blocks(self) -> int:
        """In one command."""
        return min(self.controller.association.max_transfer // self.block_size, nvm.MAX_BLOCKS)

    def queue(self, queue_id: int | None) -> QueueCore:
        """That I/O queue, or else the next one with room."""
        queues = self.controller.association.io
        if queue_id is None and len(queues) == 1:
            return queues[0]
        if not self.controller.current().io:
            raise ValueError("the controller was connected with no I/O queues")
        if queue_id is not None:
            return queues[integer("queue_id", queue_id, 1, len(queues)) - 1]
        for _ in queues:
            core = queues[next(self._turns) % len(queues)]
            if not core.has_room:
                core.pump()
            if core.has_room:
                return core
        return queues[next(self._turns) % len(queues)]

    def capsules(
        self, command: bytes, lba: int, blocks: int, memory: Memory | None
    ) -> Iterator[Capsule]:
        """`command` for each part that the controller takes at once."""
        size = self.block_size
        for first, count in split(lba, blocks, self.most_blocks):
            how = self.way_of(memory, count * size, command is self.read)
            yield Capsule(command, how, count * size, memory, (first - lba) * size, first, count)

    def way_of(self, memory: Memory | None, length: int, inbound: bool) -> int:
        """The `how` of a capsule."""
        association = self.controller.current()
        key = INVALIDATE if association.settings.remote_invalidation else 0
        if inbound:
            return key | INBOUND | (0 if memory is None else IN_PLACE)
        if length <= association.in_capsule_size and can_be_copied(memory):
            return IN_CAPSULE
        return key | (IN_PLACE if isinstance(memory, Buffer) or length > LONGEST_COPY else 0)

    @contextlib.contextmanager
    def memory(
        self, command: bytes, lba: int, data: BytesLike | Buffer
    ) -> Iterator[tuple[int, int, Memory]]:
        """The blocks that `data` covers from `lba`, and its bytes."""
        reads = command is self.read
        name = "buffer" if reads else "data"
        if isinstance(data, Buffer):
            if reads and not is_writable(data):
                raise ValueError("buffer is read-only, but has to be written to")
            yield (*self._covered(name, lba, len(data)), data)
        else:
            with byte_view(name, data, writable=reads) as view:
                yield (*self._covered(name, lba, len(view)), view)

    def _covered(self, name: str, lba: int, length: int) -> tuple[int, int]:
        blocks, rest = divmod(length, self.block_size)
        if rest or not blocks:
            raise ValueError(
                f"{name} must be one or more whole blocks of {self.block_size} bytes, "
                f"but has {length} bytes"
            )
        return self.range(lba, blocks)

    def range(self, lba: int, blocks: int) -> tuple[int, int]:
        self.controller.handle.check_open()
        lba = integer("lba", lba, 0, self.blocks - 1, limit="the namespace's last block")
        limit = "what is left of the namespace"
        return lba, integer("blocks", blocks, 1, self.blocks - lba, limit=limit)

    def check_format(self, deadline: float) -> Exchange[None]:
        """For commands without data, whose length would otherwise betray a changed block size."""
        association = self.controller.current()
        if association is not self._identified_on:
            command = admin.identify(IdentifyType.NAMESPACE, nsid=self.nsid)
            raw = yield from association.admin.fetch(command, IDENTIFY_SIZE, deadline)
            now = NamespaceInfo.unpack(raw)
            if now.active and format_in_use(now).lbads != format_in_use(self.info).lbads:
                raise ValueError(f"namespace {self.nsid} has another block size now; get it anew")
            self._identified_on = association


def split(lba: int, blocks: int, most: int) -> Iterator[tuple[int, int]]:
    end = lba + blocks
    for first in range(lba, end, most):
        yield first, min(most, end - first)
