"""Reads the lab's captures without the product's help, and writes them out in other forms."""

import io
import struct
import subprocess
from pathlib import Path

from rdmapy.mad.capture import Capture

CAPTURES = Path(__file__).parent / "captures"
REJECTS = CAPTURES / "rejects.pcap"
ETHERNET, RAW_IP, ERF, INFINIBAND = 1, 101, 197, 247
# In an untagged RoCE v2 frame over IPv4.
IP_AT, TRANSPORT_AT, MAD_AT = 14, 42, 62


def frames_of(path):
    data, at, frames = path.read_bytes(), 24, []
    while at < len(data):
        (size,) = struct.unpack_from("<I", data, at + 8)
        frames.append(data[at + 16 : at + 16 + size])
        at += 16 + size
    return frames


def roce_frames(path=REJECTS):
    return [frame for frame in frames_of(path) if frame[36:38] == (4791).to_bytes(2, "big")]


def cm_frames(path=REJECTS):
    return [frame for frame in roce_frames(path) if frame[TRANSPORT_AT] == 0x64]


def with_mad(frame, mad):
    return frame[:MAD_AT] + mad.pack() + frame[MAD_AT + 256 :]


def pcap(frames, link_type=ETHERNET, order="<", magic=0xA1B2C3D4, time=(0, 0)):
    return struct.pack(order + "IHH8xII", magic, 2, 4, 65535, link_type) + b"".join(
        struct.pack(order + "IIII", *time, len(frame), len(frame)) + frame for frame in frames
    )


def block(kind, body, order="<"):
    body += bytes(-len(body) % 4)
    length = struct.pack(order + "I", len(body) + 12)
    return struct.pack(order + "I", kind) + length + body + length


def section(order="<", link_type=ETHERNET, options=b""):
    """The start of a pcapng section with one interface."""
    header = block(0x0A0D0D0A, struct.pack(order + "IHHq", 0x1A2B3C4D, 1, 0, -1), order)
    return header + block(1, struct.pack(order + "HxxI", link_type, 0) + options, order)


def packet_blocks(frames, order="<", interface=0, ticks=0):
    return b"".join(
        block(6, struct.pack(order + "5I", interface, 0, ticks, len(f), len(f)) + f, order)
        for f in frames
    )


def read(data):
    capture = Capture()
    capture.read(io.BytesIO(data))
    return capture


def summary(capture):
    """What must not depend on the form of a capture."""
    return [(e.request, e.outcome, e.reply, e.reject) for e in capture.tracker.exchanges]


def run(*command, data=None):
    """The output of one of Wireshark's tools."""
    return subprocess.run(command, input=data, capture_output=True, check=True, timeout=60).stdout
