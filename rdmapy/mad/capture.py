"""Turns a packet capture into exchanges, and says what kept it from being read in full."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator

from rdmapy._base.core import core_of
from rdmapy.errors import FormatError
from rdmapy.mad import mpa
from rdmapy.mad.capture_file import CutShort, Interface, Packet, open_packets
from rdmapy.mad.frames import FINDERS, Transport, format_host
from rdmapy.mad.header import Mad
from rdmapy.mad.messages import CM_CLASS
from rdmapy.mad.tracker import Observation, Tracker

MAX_ATTEMPTS = 100_000
MAX_MESSAGES = 700_000

_UD_SEND_ONLY = 0x64
_GSI_QPN = b"\0\0\1"
_TRANSPORT_HEADERS = 20  # base and datagram
# From a bare InfiniBand packet up to one in IPv6, VLAN tags and a tunnel.
_LENGTHS_WITH_A_MAD = range(8 + _TRANSPORT_HEADERS + Mad.SIZE, 450)


class Capture:
    """What has been read from a capture so far. It stays valid if `read` fails."""

    def __init__(self) -> None:
        self.tracker = Tracker()
        self.iwarp = mpa.Follower()
        self.packets = 0
        self.rdma_packets = 0
        self.cm_messages = 0
        self.warnings: list[str] = []
        self._cut_messages = 0
        self._cut_length = 0
        self._unreadable_packets = 0
        self._unreadable_link_type = 0

    def read(
        self, stream: io.BufferedIOBase, on_progress: Callable[[int], None] = lambda size: None
    ) -> None:
        """Read `stream` to its end, telling `on_progress` how many bytes have been taken.

        Raises:
            FormatError: it is not a capture, is damaged, is beyond a limit, or has only packets
                that we cannot read.
        """
        packets = open_packets(stream, on_progress)
        try:
            for seen in self._cm_messages_in(packets):
                self.cm_messages += 1
                self._follow(seen)
        except CutShort:
            self.warnings.append(
                f"the capture is cut short (truncated) after {self.packets} whole packets"
            )
        except FormatError as error:
            raise FormatError(f"{error}, after {self.packets} whole packets") from None
        if self._unreadable_packets:
            self._complain(
                f"{self._unreadable_packets} packets have link type {self._unreadable_link_type}, "
                "which is not Ethernet, Linux cooked, raw IP, ERF or InfiniBand",
                fatal=self._unreadable_packets == self.packets,
            )
        if self._cut_messages:
            self._complain(
                f"a snap length of {self._cut_length} bytes cut off {self._cut_messages} packets "
                "that look like connection messages: capture whole packets (`tcpdump -s 0`)",
                fatal=not self.cm_messages,
            )

    def _follow(self, seen: Observation) -> None:
        follower = core_of(self.tracker)
        follower.follow(seen)
        self._limit_attempts(follower.exchanges.popitem)
        if follower.messages > MAX_MESSAGES:
            raise _beyond(f"{MAX_MESSAGES:,} connection messages")

    def _follow_tcp(self, frame: bytes, transport: Transport, time: float | None) -> None:
        if (segment := mpa.read_segment(frame, transport)) is None:
            return
        message = self.iwarp.follow(segment, self.packets, time)
        if message is None:
            is_short = segment.data.startswith(b"MPA ID") and len(segment.data) < mpa.Header.SIZE
        else:
            is_short = not message.is_whole
            self.cm_messages += 1
            self._limit_attempts(self.iwarp.attempts.pop)
        if is_short and segment.is_cut:
            self._note_cut(frame)

    def _limit_attempts(self, forget_the_last: Callable[[], object]) -> None:
        if len(core_of(self.tracker).exchanges) + len(self.iwarp.attempts) > MAX_ATTEMPTS:
            forget_the_last()
            raise _beyond(f"{MAX_ATTEMPTS:,} connection attempts")

    def _complain(self, message: str, *, fatal: bool) -> None:
        if fatal:
            raise FormatError(message)
        self.warnings.append(message)

    def _cm_messages_in(self, packets: Iterator[Packet]) -> Iterator[Observation]:
        for interface, ticks, length, frame in packets:
            self.packets += 1
            find_transport = FINDERS.get(interface.link_type)
            if find_transport is None:
                self._unreadable_packets += 1
                self._unreadable_link_type = interface.link_type
                continue
            try:
                transport = find_transport(frame, 0)
                if transport is None:
                    continue
                at, source, destination, size, is_tcp = transport
                if is_tcp:
                    if self.iwarp.attempts or mpa.may_start_a_message(frame, at):
                        self._follow_tcp(frame, transport, _time(interface, ticks))
                    continue
                self.rdma_packets += 1
                if frame[at] != _UD_SEND_ONLY:
                    continue
                psn = frame[at + 9] << 16 | frame[at + 10] << 8 | frame[at + 11]
                start = at + _TRANSPORT_HEADERS
                if frame[at + 5 : at + 8] != _GSI_QPN or frame[start + 1] != CM_CLASS:
                    continue
            except IndexError:
                if len(frame) < length and length in _LENGTHS_WITH_A_MAD:
                    self._note_cut(frame)
                continue
            if len(frame) < start + Mad.SIZE:
                self._note_cut(frame)
                continue
            yield Observation(
                frame[start : start + Mad.SIZE],
                format_host(frame[source : source + size]),
                format_host(frame[destination : destination + size]),
                psn,
                self.packets,
                _time(interface, ticks),
            )

    def _note_cut(self, frame: bytes) -> None:
        self._cut_messages += 1
        self._cut_length = max(self._cut_length, len(frame))


def _time(interface: Interface, ticks: int | None) -> float | None:
    return None if ticks is None else interface.offset_seconds + ticks / interface.ticks_per_second


def _beyond(limit: str) -> FormatError:
    return FormatError(f"it is beyond the limit of {limit} (`editcap -c` splits a capture)")
