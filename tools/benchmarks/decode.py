"""Time `rdmapy decode` beside tshark on generated captures, and show that its memory stays flat.

Needs no RDMA device. Both programs must find every reject, or the run fails.
"""

from __future__ import annotations

import argparse
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from ipaddress import IPv4Address
from pathlib import Path
from typing import NamedTuple

from rdmapy import RejectReason, mad

CLIENT, SERVER = IPv4Address("198.51.100.1"), IPv4Address("198.51.100.2")
CONNECTIONS = 1000
CM_BYTES_PER_CONNECTION = 845  # half are a REQ and a REJ, half a REQ, a REP and an RTU
UD_SEND, RC_WRITE, RC_ACKNOWLEDGE = 0x64, 0x0A, 0x11


class Cost(NamedTuple):
    seconds: float
    peak_megabytes: float


def packet(source: IPv4Address, opcode: int, qpn: int, payload: bytes) -> bytes:
    """A pcap record of one RoCE v2 packet."""
    destination = SERVER if source == CLIENT else CLIENT
    transport = struct.pack(">BxHII", opcode, 0xFFFF, qpn, 0) + payload + bytes(4)
    udp = struct.pack(">HHHxx", 49152, 4791, 8 + len(transport)) + transport
    ip = struct.pack(
        ">BxH4xBBxx4s4s", 0x45, 20 + len(udp), 64, 17, source.packed, destination.packed
    )
    frame = bytes(12) + b"\x08\x00" + ip + udp
    return struct.pack("<8xII", len(frame), len(frame)) + frame


def attempt(number: int) -> Iterator[bytes]:
    """The packets of one connection attempt. Every second one is rejected."""
    header = mad.IPHeader(source=CLIENT, source_port=number % 65536, destination=SERVER)
    request = mad.Req(
        local_comm_id=number + 1,
        service_id=mad.service_id(7471),
        local_qpn=number + 16,
        private_data=header.pack(),
    )
    messages: list[tuple[IPv4Address, mad.CMMessage]] = [(CLIENT, request)]
    if number % 2:
        messages.append((SERVER, mad.Rej.for_message(request, RejectReason.INVALID_SERVICE_ID)))
    else:
        own, peer = number + (1 << 31), request.local_comm_id
        reply = mad.Rep(local_comm_id=own, remote_comm_id=peer, local_qpn=number + 16)
        messages += [(SERVER, reply), (CLIENT, mad.Rtu(local_comm_id=peer, remote_comm_id=own))]
    for source, message in messages:
        datagram = struct.pack(">II", 0x80010000, 1) + message.to_mad(transaction_id=number).pack()
        yield packet(source, UD_SEND, 1, datagram)


def write_capture(path: Path, size: int, connections: int) -> None:
    """Attempts spread evenly among acknowledged 1 KiB writes, `size` bytes in all."""
    traffic = packet(CLIENT, RC_WRITE, 16, struct.pack(">QII", 0, 0, 1024) + bytes(1024))
    traffic += packet(SERVER, RC_ACKNOWLEDGE, 16, bytes(4))
    with path.open("wb") as file:
        file.write(struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 262144, 1))
        for number in range(connections):
            file.writelines(attempt(number))
            missing = size * (number + 1) // connections - file.tell()
            file.write(traffic * (missing // len(traffic)))


def measure(command: Sequence[str], output: Path) -> Cost:
    with output.open("wb") as file:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed with status {process.returncode}")
    return Cost(seconds, usage.ru_maxrss * 1024 / 1e6)


def compare(folder: Path, megabytes: float, connections: int) -> dict[str, Cost]:
    capture, output = folder / "capture.pcap", folder / "output"
    write_capture(capture, int(megabytes * 1e6), connections)
    only_rejects = "-Y infiniband.cm.rej.reason -T fields -e _ws.col.Info"
    commands = {
        "rdmapy": [sys.executable, "-m", "rdmapy", "decode", str(capture)],
        "tshark": ["tshark", "-n", "-r", str(capture), *only_rejects.split()],
    }
    costs = {}
    for name, command in commands.items():
        costs[name] = measure(command, output)
        with output.open() as lines:
            rejects = sum("reject" in line.lower() for line in lines)
        if rejects != connections // 2:
            raise SystemExit(f"{name} found {rejects} rejects, not {connections // 2}")
    return costs


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=200, help="size of the largest capture")
    size = parser.parse_args(arguments).megabytes
    if not shutil.which("tshark"):
        raise SystemExit("this benchmark needs tshark (Debian: apt-get install tshark)")
    print("| Capture | Attempts | rdmapy decode | tshark |\n|---|---|---|---|")
    cases = [
        (size / 10, CONNECTIONS),
        (size, CONNECTIONS),
        (size / 10, int(size * 1e5) // CM_BYTES_PER_CONNECTION),  # the worst case: nothing else
    ]
    with tempfile.TemporaryDirectory() as folder:
        for megabytes, connections in cases:
            costs = compare(Path(folder), megabytes, connections).values()
            cells = " | ".join(f"{c.seconds:.2f} s, {c.peak_megabytes:.0f} MB" for c in costs)
            print(f"| {megabytes:g} MB | {connections:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
