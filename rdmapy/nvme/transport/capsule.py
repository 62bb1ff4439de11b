"""A command for the transport to send, and what is to become of its data."""

from __future__ import annotations

from typing import NamedTuple

from rdmapy._base.core import core_of
from rdmapy._native import objects
from rdmapy.nvme.wire.command import Command
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import Access

# The bits of `how`. With none of the first four, the target reads a copy of the data.
INBOUND = objects.INBOUND  # the target writes the data
IN_PLACE = objects.IN_PLACE  # it reaches the memory itself, and not a copy
IN_CAPSULE = objects.IN_CAPSULE  # the data travels with the command
INVALIDATE = objects.INVALIDATE  # it gets a key of its own, which the target is asked to invalidate
KEEPS_ID, KEEPS_SGL = objects.KEEPS_ID, objects.KEEPS_SGL  # the script has chosen them
RESERVED = objects.RESERVED  # for keep-alives: a place beyond the depth, and none in the history


class Capsule(NamedTuple):
    """Its data is `length` bytes of `memory` from `start`, or with no memory `Request.data`.

    The queue fills in the id, the SGL, and `lba` and `blocks` if there are any.
    """

    command: bytes
    how: int = 0
    length: int = 0
    memory: memoryview | Buffer | None = None
    start: int = 0
    lba: int = 0
    blocks: int = 0

    @classmethod
    def of(
        cls, command: Command, how: int = 0, length: int = 0, memory: memoryview | None = None
    ) -> Capsule:
        how |= KEEPS_ID * (command.command_id is not None) | KEEPS_SGL * (command.sgl is not None)
        return cls(command.pack(), how, length, memory)

    @classmethod
    def raw(cls, data: bytes) -> Capsule:
        """Any bytes, as they are."""
        rest = memoryview(data)[Command.SIZE :]
        return cls(data[: Command.SIZE], KEEPS_ID | KEEPS_SGL | IN_CAPSULE, len(rest), rest)

    def halves(self) -> tuple[Capsule, Capsule]:
        """For a command of several blocks."""
        blocks = self.blocks // 2
        length = self.length // self.blocks * blocks
        second = self._replace(
            length=self.length - length,
            start=self.start + length,
            lba=self.lba + blocks,
            blocks=self.blocks - blocks,
        )
        return self._replace(length=length, blocks=blocks), second

    def view(self) -> memoryview:
        whole = self.memory.view if isinstance(self.memory, Buffer) else self.memory
        return memoryview(b"") if whole is None else whole[self.start : self.start + self.length]


def is_writable(buffer: Buffer) -> bool:
    return bool(buffer.access & Access.LOCAL_WRITE)


def can_be_copied(memory: memoryview | Buffer | None) -> bool:
    """The CPU may have no mapping of a bare address or a dma-buf."""
    return not isinstance(memory, Buffer) or core_of(memory).memory is not None
