"""Protection information with the 16-bit guard, where it travels inside each block."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

from rdmapy._base.records import Record, uint
from rdmapy.nvme.wire.command import Command

# PRINFO, in dword 12 of a command that names blocks. Dword 14 has the first reference tag.
CHECK_REFERENCE_TAG = 1 << 26
CHECK_APPLICATION_TAG = 1 << 27
CHECK_GUARD = 1 << 28
CONTROLLER_ACTS = 1 << 29

# Of DPS in Identify Namespace.
DPS_TYPE = 0b111
DPS_FIRST = 1 << 3

_POLYNOMIAL = 0x1_8BB7
_EXTENDED_FORMATS = 12
_UNCHECKED = 0xFFFF
_TAG = 0xFFFF_FFFF


class ProtectionInfo(Record, size=8, byte_order="big"):
    guard: int = uint(0, 2)
    application_tag: int = uint(2, 2)
    reference_tag: int = uint(4, 4)


class ExtendedFormat(Record, size=4, byte_order="little"):
    """What an LBA format's protection is like. All zeros is the 16-bit guard as it is made here."""

    storage_tag_bits: int = uint(0, 2, bits=(6, 0))
    guard_format: int = uint(0, 2, bits=(8, 7))


def extended_format(data: bytes, index: int) -> ExtendedFormat:
    """From Identify Namespace for the NVM command set (CNS 5)."""
    return ExtendedFormat.unpack(data[_EXTENDED_FORMATS + index * ExtendedFormat.SIZE :])


def _remainder(value: int) -> int:
    while (excess := value.bit_length() - _POLYNOMIAL.bit_length()) >= 0:
        value ^= _POLYNOMIAL << excess
    return value


@functools.cache
def _terms(exponent: int) -> tuple[int, ...]:
    """The powers of x in the remainder of x ** exponent."""
    remainder = _remainder(1 << exponent)
    return tuple(bit for bit in range(16) if remainder >> bit & 1)


def crc16(data: bytes | bytearray | memoryview) -> int:
    """T10-DIF's CRC. Folding one long number in half is far faster than a table in Python."""
    value = int.from_bytes(data, "big") << 16
    for level in range(len(data).bit_length() + 2, 3, -1):
        high, value = value >> (1 << level), value & (1 << (1 << level)) - 1
        for shift in _terms(1 << level):
            value ^= high << shift
    return _remainder(value)


def with_guard_checked(command: Command) -> Command:
    return dataclasses.replace(command, cdw12=command.cdw12 | CHECK_GUARD)


class Mismatch(NamedTuple):
    """`field` is "guard" or "reference tag"."""

    lba: int
    field: str
    expected: int
    found: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Protection:
    """How a namespace's blocks are protected. The reference tag of types 1 and 2 is the LBA.

    Attributes:
        block_size: with the metadata.
        offset: of the protection information in a block. The guard covers all that comes before.
    """

    type: int
    block_size: int
    offset: int

    def checked(self, command: Command) -> Command:
        """A command that names blocks, asking the controller to check them too."""
        if self.type == 3:
            return with_guard_checked(command)
        checks = CHECK_GUARD | CHECK_REFERENCE_TAG
        return dataclasses.replace(command, cdw12=command.cdw12 | checks, cdw14=command.lba & _TAG)

    def generated(self, command: Command) -> Command:
        """A Write Zeroes, asking the controller to protect the blocks."""
        cdw12 = command.cdw12 | CONTROLLER_ACTS
        return dataclasses.replace(command, cdw12=cdw12, cdw14=command.lba & _TAG)

    def fill(self, blocks: memoryview, lba: int) -> None:
        """Set each guard and reference tag. The tags that NVMe leaves to the host's user stay."""
        for number, start in enumerate(range(0, len(blocks), self.block_size), lba):
            at = start + self.offset
            given = ProtectionInfo.unpack(blocks[at:])
            blocks[at : at + ProtectionInfo.SIZE] = ProtectionInfo(
                guard=crc16(blocks[start:at]),
                application_tag=given.application_tag,
                reference_tag=given.reference_tag if self.type == 3 else number & _TAG,
            ).pack()

    def first_mismatch(self, blocks: memoryview, lba: int) -> Mismatch | None:
        for number, start in enumerate(range(0, len(blocks), self.block_size), lba):
            at = start + self.offset
            found = ProtectionInfo.unpack(blocks[at:])
            if found.application_tag == _UNCHECKED and (
                self.type != 3 or found.reference_tag == _TAG
            ):
                continue  # as a block reads that has never been written
            if found.guard != (guard := crc16(blocks[start:at])):
                return Mismatch(number, "guard", guard, found.guard)
            # Many a target starts with zeros throughout, whose guard is right.
            blank = found == ProtectionInfo() and not any(blocks[start:at])
            if self.type != 3 and found.reference_tag != number & _TAG and not blank:
                return Mismatch(number, "reference tag", number & _TAG, found.reference_tag)
        return None
