"""Reads the packets of a pcap or pcapng stream, which may be gzipped, in constant memory.

dpkt's readers are not used because they drop a packet's original length, which shows a snap
length, and apply the first pcapng interface's link type and clock to all interfaces.
"""

from __future__ import annotations

import gzip
import io
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from rdmapy.errors import FormatError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_CHUNK = 1 << 18
# A larger length is damage, which must not make us gather the rest of the file in memory.
_MAX_RECORD = 1 << 24
MAX_INTERFACES = 65_536
_USUAL_SNAP_LENGTH = 262144

# Magic number: ticks a second, and the size of a record's header.
_PCAP_KINDS = {0xA1B2C3D4: (10**6, 16), 0xA1B23C4D: (10**9, 16), 0xA1B2CD34: (10**6, 24)}
_SECTION_MAGIC = b"\n\r\r\n"
_SECTION_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_SECTION, _INTERFACE, _OLD_PACKET, _SIMPLE_PACKET, _PACKET = 0x0A0D0D0A, 1, 2, 3, 6
_OPTION_RESOLUTION, _OPTION_OFFSET = 9, 14

_OTHER_PACKAGING = {
    b"\x28\xb5\x2f\xfd": "is compressed with zstd: pipe it in with `zstd -dc`",
    b"\xfd7zXZ": "is compressed with xz: pipe it in with `xz -dc`",
    b"BZh": "is compressed with bzip2: pipe it in with `bzip2 -dc`",
    b"\x04\x22\x4d\x18": "is compressed with lz4: pipe it in with `lz4 -dc`",
    b"PK\x03\x04": "is a zip archive: unpack it first",
    b"\x1f\x8b": "is gzipped twice: pipe it in with `gzip -dc`",
}


class Interface(NamedTuple):
    link_type: int
    snap_length: int
    ticks_per_second: int = 10**6
    offset_seconds: int = 0


# The interface, the time in its ticks, the length on the wire and the bytes captured. It is a
# plain tuple because one is made for every packet.
Packet = tuple[Interface, int | None, int, bytes]


class CutShort(FormatError):
    """The stream ends in the middle of a record."""


class _Source(io.RawIOBase):
    """Reports progress, and lets the first bytes of a pipe be looked at and then read again."""

    def __init__(self, stream: io.BufferedIOBase, on_progress: Callable[[int], None]) -> None:
        self._stream = stream
        self._on_progress = on_progress
        self._ahead = stream.read(2)
        self._total = 0
        self.is_gzip = self._ahead == b"\x1f\x8b"

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        data = self._ahead[: len(view)] or self._stream.read1(len(view))
        self._ahead = self._ahead[len(data) :]
        view[: len(data)] = data
        self._total += len(data)
        self._on_progress(self._total)
        return len(data)


class _Window:
    """The part of the stream that is in memory."""

    def __init__(self, source: _Source) -> None:
        # read1, unlike read, hands over all that precedes the break in a damaged gzip stream.
        self._read = gzip.GzipFile(fileobj=source).read1 if source.is_gzip else source.read
        self._gzip_was_cut = False
        self.data = b""

    def refill(self, start: int, needed: int) -> bool:
        """Drop `start` bytes and read until `needed` are there. False at a clean end."""
        parts = [self.data[start:]]
        size = len(parts[0])
        while size < needed and (part := self._read_some()):
            parts.append(part)
            size += len(part)
        self.data = b"".join(parts)
        if size < needed and (size or self._gzip_was_cut):
            raise CutShort("it is cut short")
        return size >= needed

    def _read_some(self) -> bytes | None:
        try:
            return self._read(_CHUNK)
        except EOFError:
            self._gzip_was_cut = True
            return None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise FormatError(f"its gzip compression is damaged ({error})") from None


def open_packets(stream: io.BufferedIOBase, on_progress: Callable[[int], None]) -> Iterator[Packet]:
    """Check the file's header, and return its packets. Messages say "it" for the file.

    Raises:
        FormatError: it is not a capture. While iterating, it is damaged or `CutShort`.
    """
    window = _Window(_Source(stream, on_progress))
    try:
        if not window.refill(0, 24):
            raise FormatError("it is empty")
    except CutShort:
        pass  # the magic number tells a cut capture from a short file of another kind
    head = window.data
    for order in "<>":
        kind = _PCAP_KINDS.get(struct.unpack_from(order + "I", head.ljust(4))[0])
        if kind and len(head) >= 24:
            return _pcap_packets(window, order, *kind)
        if len(head) < 24 and (kind or not head or head.startswith(_SECTION_MAGIC)):
            raise FormatError("it is cut short inside its file header")
    if head.startswith(_SECTION_MAGIC):
        return _pcapng_packets(window)
    raise FormatError(_explain_foreign(head))


def _explain_foreign(head: bytes) -> str:
    for magic, explanation in _OTHER_PACKAGING.items():
        if head.startswith(magic):
            return f"it {explanation}"
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or all(
        byte >= 0x20 or byte in b"\t\r\n" for byte in head[:64]
    ):
        return "it is text, not a pcap or pcapng capture: save packets with `tcpdump -w FILE`"
    return (
        f"it is not a pcap or pcapng capture (it starts with {head[:4].hex(' ')}); "
        "`editcap -F pcapng` converts other capture formats"
    )


def _pcap_packets(window: _Window, order: str, ticks: int, header_size: int) -> Iterator[Packet]:
    snap_length, link_type = struct.unpack_from(order + "II", window.data, 16)
    interface = Interface(link_type & 0xFFFF, snap_length, ticks)  # the top bits describe the FCS
    limit = min(max(snap_length, _USUAL_SNAP_LENGTH), _MAX_RECORD)
    read_header = struct.Struct(order + "IIII").unpack_from
    at, needed = 24, header_size
    while window.refill(at, needed):
        data, at, needed = window.data, 0, header_size
        size = len(data)
        while at + header_size <= size:
            seconds, fraction, captured, length = read_header(data, at)
            if captured > limit:
                raise FormatError(f"it is damaged: a packet claims to have {captured} bytes")
            end = at + header_size + captured
            if end > size:
                needed = end - at
                break
            yield interface, seconds * ticks + fraction, length, data[at + header_size : end]
            at = end


def _pcapng_blocks(window: _Window) -> Iterator[tuple[str, int, bytes]]:
    """The byte order, type and body of each block."""
    order, at, needed = "<", 0, 12
    while window.refill(at, needed):
        data, at, needed = window.data, 0, 12
        size = len(data)
        while at + 12 <= size:
            kind, length = struct.unpack_from(order + "II", data, at)
            if kind == _SECTION:  # reads the same in either order
                order = _SECTION_ORDERS.get(data[at + 8 : at + 12], "")
                if not order:
                    raise FormatError("it is damaged: a pcapng section has no byte-order mark")
                (length,) = struct.unpack_from(order + "I", data, at + 4)
            if length < 12 or length % 4 or length > _MAX_RECORD:
                raise FormatError(f"it is damaged: a pcapng block claims to have {length} bytes")
            end = at + length
            if end > size:
                needed = length
                break
            if data[end - 4 : end] != data[at + 4 : at + 8]:
                raise FormatError("it is damaged: the two lengths of a pcapng block differ")
            yield order, kind, data[at + 8 : end - 4]
            at = end


def _pcapng_packets(window: _Window) -> Iterator[Packet]:
    interfaces: list[Interface] = []
    try:
        for order, kind, body in _pcapng_blocks(window):
            if kind in (_PACKET, _OLD_PACKET):
                layout = order + ("IIIII" if kind == _PACKET else "HxxIIII")
                index, high, low, captured, length = struct.unpack_from(layout, body)
                if 20 + captured > len(body):
                    raise FormatError("it is damaged: a packet is longer than its pcapng block")
                yield interfaces[index], high << 32 | low, length, body[20 : 20 + captured]
            elif kind == _SIMPLE_PACKET:
                (length,) = struct.unpack_from(order + "I", body)
                captured = min(length, interfaces[0].snap_length or length)
                yield interfaces[0], None, length, body[4 : 4 + captured]
            elif kind == _INTERFACE:
                if len(interfaces) == MAX_INTERFACES:
                    raise FormatError(f"it is beyond the limit of {MAX_INTERFACES:,} interfaces")
                interfaces.append(_read_interface(order, body))
            elif kind == _SECTION:
                interfaces.clear()
    except struct.error:
        raise FormatError("it is damaged: a pcapng block is too short for its type") from None
    except IndexError:
        raise FormatError("it is damaged: a packet names an undeclared interface") from None


def _read_interface(order: str, body: bytes) -> Interface:
    interface = Interface(*struct.unpack_from(order + "HxxI", body))
    at = 8
    while at + 4 <= len(body):
        code, length = struct.unpack_from(order + "HH", body, at)
        if code == _OPTION_RESOLUTION:
            (power,) = struct.unpack_from("B", body, at + 4)
            ticks = 2 ** (power & 0x7F) if power & 0x80 else 10**power
            interface = interface._replace(ticks_per_second=ticks)
        elif code == _OPTION_OFFSET:
            (offset,) = struct.unpack_from(order + "q", body, at + 4)
            interface = interface._replace(offset_seconds=offset)
        at += 4 + length + -length % 4
    return interface
