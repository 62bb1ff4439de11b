"""Blocks with 8 bytes of metadata at their end, which may be protection information."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rdmapy.nvme.target.task import Refusal
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.protection import (
    CHECK_APPLICATION_TAG,
    CHECK_GUARD,
    CHECK_REFERENCE_TAG,
    CONTROLLER_ACTS,
    ProtectionInfo,
    crc16,
)
from rdmapy.nvme.wire.status import Status

METADATA_SIZE = ProtectionInfo.SIZE

_TAG, _UNCHECKED = 0xFFFF_FFFF, 0xFFFF
_INVERTED = bytes(range(255, -1, -1))


class Block(NamedTuple):
    data: bytes
    metadata: bytes


def split(view: bytes | memoryview, block_size: int) -> list[Block]:
    """As blocks travel: each followed by its metadata."""
    step = block_size + METADATA_SIZE
    wholes = (bytes(view[start : start + step]) for start in range(0, len(view), step))
    return [Block(whole[:block_size], whole[block_size:]) for whole in wholes]


def join(blocks: Sequence[Block]) -> bytes:
    return b"".join(data + metadata for data, metadata in blocks)


def inverted(blocks: Sequence[Block]) -> list[Block]:
    """As blocks are stored, so that an unwritten one has all ones and is not checked."""
    return [Block(data, metadata.translate(_INVERTED)) for data, metadata in blocks]


class Checks(NamedTuple):
    """What one command asks for. With `type` 0 the metadata is the host's own affair."""

    type: int
    control: int
    reference_tag: int
    application_tag: int = 0
    application_mask: int = 0

    @classmethod
    def of(cls, command: Command, protection: int) -> Checks:
        control = command.cdw12 if protection else 0
        wrong_tag = protection == 1 and command.cdw14 != command.lba & _TAG
        if control & CHECK_REFERENCE_TAG and (wrong_tag or protection == 3):
            raise Refusal(Status.INVALID_PROTECTION_INFORMATION)
        return cls(protection, control, command.cdw14, command.cdw15 & 0xFFFF, command.cdw15 >> 16)

    @property
    def controller_acts(self) -> bool:
        """The metadata does not travel: the controller makes it, or strips it."""
        return bool(self.control & CONTROLLER_ACTS)

    def generate(self, blocks: Sequence[bytes], first: int = 0) -> list[Block]:
        """For the blocks of the command from the `first` on."""
        guards = {data: crc16(data) for data in set(blocks)}
        made = (
            ProtectionInfo(
                guard=guards[data],
                application_tag=self.application_tag,
                reference_tag=self._reference_tag(index),
            )
            for index, data in enumerate(blocks, first)
        )
        return [Block(data, info.pack()) for data, info in zip(blocks, made, strict=True)]

    def check(self, blocks: Sequence[Block]) -> None:
        control = self.control
        for index, (data, metadata) in enumerate(blocks):
            found = ProtectionInfo.unpack(metadata)
            escapes = self.type != 3 or found.reference_tag == _TAG
            if found.application_tag == _UNCHECKED and escapes:
                continue
            if control & CHECK_GUARD and found.guard != crc16(data):
                raise Refusal(Status.GUARD_CHECK_ERROR)
            differences = (found.application_tag ^ self.application_tag) & self.application_mask
            if control & CHECK_APPLICATION_TAG and differences:
                raise Refusal(Status.APPLICATION_TAG_CHECK_ERROR)
            if control & CHECK_REFERENCE_TAG and found.reference_tag != self._reference_tag(index):
                raise Refusal(Status.REFERENCE_TAG_CHECK_ERROR)

    def _reference_tag(self, index: int) -> int:
        return self.reference_tag + (0 if self.type == 3 else index) & _TAG
