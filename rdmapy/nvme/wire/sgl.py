"""The descriptor in a command that says where its data is."""

from __future__ import annotations

from rdmapy._base.records import Record, uint

IN_CAPSULE = 0x01
KEYED = 0x40
KEYED_INVALIDATE = 0x4F
MAX_KEYED_LENGTH = (1 << 24) - 1


class KeyedSGL(Record, size=16, byte_order="little"):
    """Host memory that the target reaches by RDMA. The defaults describe no data.

    `type` is 0x40, or 0x4F to have the target invalidate `rkey` with its response. The fields
    cover all 16 bytes, so this record can also spell any other descriptor.
    """

    address: int = uint(0, 8)
    length: int = uint(8, 3)
    rkey: int = uint(11, 4)
    type: int = uint(15, 1, default=KEYED)


class InCapsuleSGL(Record, size=16, byte_order="little"):
    """Data that follows the command in the same message, `offset` bytes into the data area."""

    offset: int = uint(0, 8)
    length: int = uint(8, 4)
    type: int = uint(15, 1, default=IN_CAPSULE)


SGL = KeyedSGL | InCapsuleSGL
NO_DATA = KeyedSGL()


def unpack_sgl(data: bytes) -> SGL:
    """The descriptor in 16 bytes. An unknown type comes back as a `KeyedSGL` of that type."""
    return InCapsuleSGL.unpack(data) if data[15:16] == b"\x01" else KeyedSGL.unpack(data)
