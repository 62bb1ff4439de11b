"""A peer's memory, as this side names it."""

from __future__ import annotations

import dataclasses
import struct

from rdmapy._base.checks import BytesLike, byte_view, unsigned
from rdmapy.errors import FormatError

_MAGIC, _VERSION = b"RB", 1
_PACKED = struct.Struct(">2sBxIQQ")


@dataclasses.dataclass(frozen=True)
class RemoteBuffer:
    """A range of registered memory at a peer, and the key that opens it. It can be sliced."""

    address: int
    length: int
    rkey: int

    def __post_init__(self) -> None:
        try:
            self.pack()
        except struct.error:
            for name, bits in (("address", 64), ("length", 64), ("rkey", 32)):
                unsigned(name, getattr(self, name), bits)
            raise
        # For C, to which one attribute costs far less than three.
        object.__setattr__(self, "_fields", (self.address, self.length, self.rkey))

    def __setstate__(self, state: dict[str, int]) -> None:
        vars(self).update({field.name: state[field.name] for field in dataclasses.fields(self)})
        self.__post_init__()

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> RemoteBuffer:
        start, stop = slice_bounds(part, self.length)
        return RemoteBuffer(self.address + start, stop - start, self.rkey)

    def __repr__(self) -> str:
        return f"RemoteBuffer(address={self.address:#x}, length={self.length}, rkey={self.rkey:#x})"

    def pack(self) -> bytes:
        """24 bytes for any side channel: "RB", version 1, a zero, rkey, address and length."""
        return _PACKED.pack(_MAGIC, _VERSION, self.rkey, self.address, self.length)

    @classmethod
    def unpack(cls, data: BytesLike) -> RemoteBuffer:
        """The reverse of `pack`. Zeros may follow, as they do in private data.

        Raises:
            FormatError: `data` is not a packed remote buffer.
        """
        rkey, address, length = unpack_versioned("remote buffer", data, _PACKED, _MAGIC, _VERSION)
        if length >> 63 or address + length > 1 << 64:
            raise FormatError(f"a remote buffer of {length} bytes at {address:#x} cannot exist")
        return cls(address, length, rkey)


def as_remote(remote: RemoteBuffer | tuple[int, int, int]) -> RemoteBuffer:
    """Inside the library a tuple of the fields will do, which is far cheaper to make."""
    return RemoteBuffer(*remote) if isinstance(remote, tuple) else remote


def unpack_versioned(
    what: str, data: BytesLike, layout: struct.Struct, magic: bytes, version: int
) -> list[int]:
    """The fields of a stored format that follow its magic and version."""
    data = bytes(byte_view("data", data))
    if data[:2] != magic:
        raise FormatError(f"not a packed {what}: it begins with {data[:2]!r}, not {magic!r}")
    if len(data) > 2 and data[2] != version:
        raise FormatError(f"this packed {what} has version {data[2]}; rdmapy reads {version}")
    if len(data) < layout.size or any(data[layout.size :]):
        raise FormatError(f"a packed {what} has {layout.size} bytes, not {len(data)}")
    return list(layout.unpack_from(data)[2:])


def slice_bounds(part: slice, length: int) -> tuple[int, int]:
    """Python's slicing, except that overshooting is an error: it would shorten a transfer."""
    if type(part) is not slice:
        raise TypeError("a buffer takes slices, such as [0:64]; for single bytes use its view")
    start, stop, step = part.indices(length)
    if step != 1:
        raise ValueError("a slice of a buffer cannot have a step")
    if start > stop or abs(part.start or 0) > length or abs(part.stop or 0) > length:
        first, last = ("" if bound is None else bound for bound in (part.start, part.stop))
        raise ValueError(f"the slice [{first}:{last}] does not lie in a buffer of {length} bytes")
    return start, stop
