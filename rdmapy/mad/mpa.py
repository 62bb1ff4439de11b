"""iWARP's connection set-up: one MPA request and one reply at the start of a TCP connection.

The frames are those of RFC 5044 and, for revision 2, RFC 6581. Any port may carry them, so a
connection is known only by the key with which they start.
"""

from __future__ import annotations

import dataclasses
import struct
from typing import NamedTuple

from rdmapy._base.records import Record, flag, uint
from rdmapy.mad.frames import Transport

REQUEST_KEY, REPLY_KEY = b"MPA ID Req Frame", b"MPA ID Rep Frame"
_LONGEST_PRIVATE_DATA = 512
_TCP = struct.Struct("!HHI4xBB")  # the ports, sequence number, header length and flags
_FIN, _SYN, _RST, _ACK = 1, 2, 4, 16

_End = tuple[bytes, int]


class Header(Record, size=20):
    """`length` counts the read depths too, which come first if it is `enhanced`."""

    markers: bool = flag(16, bit=7)
    crc: bool = flag(16, bit=6)
    rejected: bool = flag(16, bit=5)
    enhanced: bool = flag(16, bit=4)
    revision: int = uint(17, 1)
    length: int = uint(18, 2)


class Depths(Record, size=4):
    """IRD and ORD, by the names that they have in InfiniBand."""

    peer_to_peer: bool = flag(0, bit=7)
    responder_resources: int = uint(0, 2, bits=(13, 0))
    initiator_depth: int = uint(2, 2, bits=(13, 0))


class Segment(NamedTuple):
    """Of TCP. `stamp` is the same in two copies of one packet, and seldom in a retransmission."""

    source: _End
    destination: _End
    sequence: int
    flags: int
    traffic_class: int
    stamp: bytes
    data: bytes
    is_cut: bool


def may_start_a_message(frame: bytes, at: int) -> bool:
    """A cheap test of the TCP segment at `at`."""
    return len(frame) > at + 12 and frame.startswith(b"MPA ID", at + (frame[at + 12] >> 4) * 4)


def read_segment(frame: bytes, transport: Transport) -> Segment | None:
    """None if its header is cut off."""
    at, source, destination, size, _ = transport
    if len(frame) < at + _TCP.size:
        return None
    source_port, port, sequence, words, flags = _TCP.unpack_from(frame, at)
    # IP's length leaves out Ethernet's padding. It is 0 where the adapter will split the packet.
    if size == 4:
        ip = source - 12
        length, traffic_class = frame[ip + 2] << 8 | frame[ip + 3], frame[ip + 1]
        end, identifier = ip + length, frame[ip + 4 : ip + 6]
    else:
        ip = source - 8
        length = frame[ip + 4] << 8 | frame[ip + 5]
        traffic_class = (frame[ip] << 4 | frame[ip + 1] >> 4) & 0xFF
        end, identifier = ip + 40 + length, b""
    start = at + (words >> 4) * 4
    return Segment(
        (frame[source : source + size], source_port),
        (frame[destination : destination + size], port),
        sequence,
        flags,
        traffic_class,
        identifier + frame[at:start],
        frame[start : end if length else None],
        bool(length) and len(frame) < end,
    )


@dataclasses.dataclass(slots=True)
class Message:
    """A request or a reply, with as much of `wire` as has been seen."""

    sequence: int
    frame: int
    time: float | None
    traffic_class: int
    stamp: bytes
    wire: bytes = b""
    transmissions: int = 1

    @property
    def header(self) -> Header:
        return Header.unpack(self.wire)

    @property
    def is_whole(self) -> bool:
        return len(self.wire) == self._size

    @property
    def _size(self) -> int:
        return Header.SIZE + min(int.from_bytes(self.wire[18:20], "big"), _LONGEST_PRIVATE_DATA)

    @property
    def depths(self) -> Depths | None:
        header, rest = self.header, self.wire[Header.SIZE :]
        has_them = header.revision >= 2 and header.enhanced and len(rest) >= Depths.SIZE
        return Depths.unpack(rest) if has_them else None

    @property
    def private_data(self) -> bytes:
        """What the application gave."""
        return self.wire[Header.SIZE + (Depths.SIZE if self.depths else 0) :]

    def take(self, segment: Segment) -> None:
        """Add what the segment holds of it, unless that would leave a gap."""
        offset = (segment.sequence - self.sequence) % 2**32
        if offset == 0 and segment.data and segment.stamp != self.stamp:
            self.stamp = segment.stamp
            self.transmissions += 1
        if offset <= len(self.wire):
            self.wire += segment.data[len(self.wire) - offset :]
            self.wire = self.wire[: self._size]


@dataclasses.dataclass(slots=True)
class Attempt:
    """It has a request, a reply or both."""

    client: _End
    server: _End
    request: Message | None = None
    reply: Message | None = None
    closed_by: str | None = None


class Follower:
    """Sorts TCP segments into attempts."""

    def __init__(self) -> None:
        self.attempts: list[Attempt] = []
        self._by_ends: dict[tuple[_End, _End], Attempt] = {}  # in both orders

    def follow(self, segment: Segment, frame: int, time: float | None) -> Message | None:
        """The message of which the segment has brought a part, if any."""
        ends = segment.source, segment.destination
        if segment.source == segment.destination:  # a reply could not be told from a request
            return None
        if segment.flags & (_SYN | _ACK) == _SYN:  # the ports are being used again
            self._by_ends.pop(ends, None)
            self._by_ends.pop(ends[::-1], None)
        attempt = self._by_ends.get(ends)
        if len(segment.data) >= Header.SIZE and segment.data.startswith((REQUEST_KEY, REPLY_KEY)):
            attempt = self._begin(attempt, segment, frame, time)
        if attempt is None:
            return None
        from_client = segment.source == attempt.client
        if segment.flags & (_FIN | _RST) and attempt.closed_by is None:
            attempt.closed_by = "client" if from_client else "server"
        message = attempt.request if from_client else attempt.reply
        if message is None:
            return None
        before = len(message.wire)
        message.take(segment)
        return message if len(message.wire) > before else None

    def _begin(
        self, attempt: Attempt | None, segment: Segment, frame: int, time: float | None
    ) -> Attempt:
        asks, ends = segment.data.startswith(REQUEST_KEY), (segment.source, segment.destination)
        known = attempt and (attempt.request if asks else attempt.reply)
        if attempt is None or (known and attempt.closed_by and known.sequence != segment.sequence):
            attempt = Attempt(*(ends if asks else ends[::-1]))
            self._by_ends[ends] = self._by_ends[ends[::-1]] = attempt
            self.attempts.append(attempt)
        message = Message(segment.sequence, frame, time, segment.traffic_class, segment.stamp)
        if asks and segment.source == attempt.client:
            attempt.request = attempt.request or message
        elif not asks and segment.source == attempt.server:
            attempt.reply = attempt.reply or message
        return attempt
