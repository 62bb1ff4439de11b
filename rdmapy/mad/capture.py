"""Turns a packet capture into exchanges, and says what kept it from being read in full."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator

from rdmapy._base.core import core_of
from rdmapy.errors import FormatError
from rdmapy.mad.capture_file import CutShort, Packet, open_packets
from rdmapy.mad.frames import FINDERS, format_host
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
        if len(follower.exchanges) > MAX_ATTEMPTS:
            follower.exchanges.popitem()
            limit = f"{MAX_ATTEMPTS:,} connection attempts"
        elif follower.messages > MAX_MESSAGES:
            limit = f"{MAX_MESSAGES:,} connection messages"
        else:
            return
        raise FormatError(f"it is beyond the limit of {limit} (`editcap -c` splits a capture)")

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
                self.rdma_packets += 1
                at, source, destination, size = transport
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
            time = None
            if ticks is not None:
                time = interface.offset_seconds + ticks / interface.ticks_per_second
            yield Observation(
                frame[start : start + Mad.SIZE],
                format_host(frame[source : source + size]),
                format_host(frame[destination : destination + size]),
                psn,
                self.packets,
                time,
            )

    def _note_cut(self, frame: bytes) -> None:
        self._cut_messages += 1
        self._cut_length = max(self._cut_length, len(frame))
