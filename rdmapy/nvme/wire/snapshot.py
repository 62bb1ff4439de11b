"""Bases for records of which a controller may fill in more than we have names for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rdmapy._base.records import Record, converted

if TYPE_CHECKING:
    from typing_extensions import Self


def trimmed(data: bytes) -> str:
    return data.partition(b"\0")[0].strip(b" ").decode(errors="backslashreplace")


def trimmed_text(offset: int, size: int, *, pad: bytes = b"\0", default: str = "") -> str:
    """A name or an address. Controllers pad these with spaces or NULs, whichever is specified."""
    return converted(
        offset,
        size,
        decode=trimmed,
        encode=lambda value: str.encode(value).ljust(size, pad),
        default=default,
    )


class Snapshot(Record, byte_order="little"):
    """A record that keeps the bytes that it was unpacked from."""

    @classmethod
    def unpack(cls, data: bytes | bytearray | memoryview) -> Self:
        """Read the first `SIZE` bytes of `data`, and keep a copy of them as `raw`.

        Raises:
            FormatError: there are too few bytes.
        """
        record = super().unpack(data)
        record.__dict__["_raw"] = bytes(memoryview(data).cast("B")[: cls.SIZE])
        return record

    @property
    def raw(self) -> bytes:
        """The bytes as they arrived, with the vendor's and reserved ones that `pack` omits."""
        return self.__dict__.get("_raw") or self.pack()


class Register(Snapshot):
    """A record that travels as one integer, which `int(record)` gives."""

    @classmethod
    def from_int(cls, value: int) -> Self:
        """Decode the low `SIZE` bytes of `value`; the rest of a result is undefined."""
        return cls.unpack((value % (1 << 8 * cls.SIZE)).to_bytes(cls.SIZE, "little"))

    def __int__(self) -> int:
        return int.from_bytes(self.raw, "little")
