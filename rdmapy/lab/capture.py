"""Records the link's packets as a pcap file."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Iterator, Set
from typing import BinaryIO

from rdmapy.lab.errors import LabError
from rdmapy.lab.guest import provider
from rdmapy.lab.provider import SOFT_IWARP

_ETH_P_ALL, _ETH_P_IP = 0x0003, 0x0800
_SO_TIMESTAMP, _SO_RCVBUFFORCE = 29, 33
_SOL_PACKET, _PACKET_STATISTICS = 263, 6
_ROCE_PORT = (4791).to_bytes(2, "big")

_LARGEST_FRAME = 1 << 17
_BACKLOG_BYTES = 256 << 20
_PCAP_HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, _LARGEST_FRAME, 1)  # 1: Ethernet


@contextlib.contextmanager
def capturing(interfaces: Set[str], path: str | os.PathLike[str]) -> Iterator[None]:
    with (
        open(path, "wb") as file,
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ETH_P_ALL)) as tap,
    ):
        tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BACKLOG_BYTES)
        tap.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        tap.setblocking(False)
        file.write(_PCAP_HEADER)
        stop = threading.Event()

        def drain_now_and_then() -> None:
            # Not for each packet, which would disturb the timing of what is being watched.
            while not stop.wait(0.5):
                _drain(tap, interfaces, file)

        thread = threading.Thread(target=drain_now_and_then, name="rdmapy-capture", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            _drain(tap, interfaces, file)
        _, dropped = struct.unpack("II", tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        if dropped:
            raise LabError(f"The capture fell behind: {os.fspath(path)} lacks {dropped} packets.")


def _drain(tap: socket.socket, interfaces: Set[str], file: BinaryIO) -> None:
    with contextlib.suppress(BlockingIOError):
        while True:
            frame, stamps, _, source = tap.recvmsg(_LARGEST_FRAME, socket.CMSG_SPACE(16))
            interface, protocol, direction, *_ = source
            # Each packet as it leaves, after any delay: Linux 6.12 misdates those that arrive.
            if interface not in interfaces or direction != socket.PACKET_OUTGOING:
                continue
            if protocol == _ETH_P_IP and _carries_rdma(frame):
                seconds, microseconds = struct.unpack("qq", stamps[0][2])
                file.write(struct.pack("<IIII", seconds, microseconds, len(frame), len(frame)))
                file.write(frame)
    file.flush()


def _carries_rdma(frame: bytes) -> bool:
    if provider() == SOFT_IWARP:
        return frame[23] == socket.IPPROTO_TCP
    return frame[23] == socket.IPPROTO_UDP and frame[36:38] == _ROCE_PORT
