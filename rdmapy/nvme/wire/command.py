"""The 64 bytes that every command capsule starts with."""

from __future__ import annotations

import operator

from rdmapy._base.records import Record, converted, uint
from rdmapy.nvme.wire.sgl import NO_DATA, SGL, unpack_sgl

USES_SGL = 0x40
"""The `flags` that a fabric demands of every command, even of one without data."""

# The rest of `flags`: two commands, sent one after the other, that are carried out as one.
FUSE_FIRST = 0b01
FUSE_SECOND = 0b10
FUSE_MASK = 0b11

_FABRICS = 0x7F
_COMMAND_ID = slice(2, 4)
_SGL = slice(24, 40)


def _pack_id(command_id: int | None) -> bytes:
    number = 0 if command_id is None else operator.index(command_id)
    if not 0 <= number <= 0xFFFF:
        raise ValueError(f"{number} is not in the range 0 to 65535")
    return number.to_bytes(2, "little")


def _unpack_id(data: bytes) -> int | None:
    return data[0] | data[1] << 8


def _pack_sgl(sgl: SGL | None) -> bytes:
    if sgl is not None and not isinstance(sgl, SGL):
        raise TypeError(f"expected KeyedSGL, InCapsuleSGL or None, not {type(sgl).__name__}")
    return (sgl or NO_DATA).pack()


class Command(Record, size=64, byte_order="little"):
    """Any command, valid or not: `Command(opcode=0x06, cdw10=1)` is Identify Controller.

    A queue chooses `command_id` and `sgl` where they are None, and sends every other value
    exactly as given. `pack` writes None as id 0 and as no data.

    Attributes:
        flags: the SGL (bits 7:6) and fused-operation (bits 1:0) selectors.
        nsid: the namespace. Its low byte is the type of a Fabrics command (opcode 0x7F).
    """

    opcode: int = uint(0, 1)
    flags: int = uint(1, 1, default=USES_SGL)
    command_id: int | None = converted(2, 2, decode=_unpack_id, encode=_pack_id, default=None)
    nsid: int = uint(4, 4)
    cdw2: int = uint(8, 4)
    cdw3: int = uint(12, 4)
    metadata_pointer: int = uint(16, 8)
    sgl: SGL | None = converted(24, 16, decode=unpack_sgl, encode=_pack_sgl, default=None)
    cdw10: int = uint(40, 4)
    cdw11: int = uint(44, 4)
    cdw12: int = uint(48, 4)
    cdw13: int = uint(52, 4)
    cdw14: int = uint(56, 4)
    cdw15: int = uint(60, 4)

    @property
    def fabrics_type(self) -> int | None:
        """Which Fabrics command this is, such as 1 for Connect; None for any other opcode."""
        return self.nsid & 0xFF if self.opcode == _FABRICS else None

    @property
    def lba(self) -> int:
        """The first block of a Read, Write, Compare, Verify or Write Zeroes."""
        return self.cdw11 << 32 | self.cdw10

    @property
    def blocks(self) -> int:
        """How many blocks such a command covers. The wire holds one less."""
        return (self.cdw12 & 0xFFFF) + 1


def fill(command: Command, command_id: int, sgl: SGL = NO_DATA) -> bytes:
    """The bytes to send: a queue's id and descriptor go only where `command` has None."""
    packed = bytearray(command.pack())
    if command.command_id is None:
        packed[_COMMAND_ID] = _pack_id(command_id)
    if command.sgl is None:
        packed[_SGL] = sgl.pack()
    return bytes(packed)


def sends_data(command: Command) -> bool:
    """Whether any data of this command flows from the host to the controller."""
    return bool((command.nsid if command.opcode == _FABRICS else command.opcode) & 1)


def returns_data(command: Command) -> bool:
    """Whether any data of this command flows from the controller to the host."""
    return bool((command.nsid if command.opcode == _FABRICS else command.opcode) & 2)


def checked(name: str, value: int, low: int, high: int) -> int:
    """`value` as an int. For builders, where a value out of range would spill into a neighbour."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {number}")
    return number
