import contextlib
import gzip
import io
import struct
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdmapy.errors import FormatError
from rdmapy.mad.capture import Capture
from tests.mad.packets import (
    CAPTURES,
    ERF,
    ETHERNET,
    INFINIBAND,
    IP_AT,
    MAD_AT,
    RAW_IP,
    REJECTS,
    TRANSPORT_AT,
    block,
    cm_frames,
    frames_of,
    packet_blocks,
    pcap,
    read,
    roce_frames,
    run,
    section,
    summary,
)

WHOLE = REJECTS.read_bytes()
FRAMES = roce_frames()
PCAPNG = section() + packet_blocks(FRAMES)


@pytest.fixture(scope="module")
def expected():
    exchanges = summary(read(WHOLE))
    assert len(exchanges) == 12
    return exchanges


def tagged(frame):
    return frame[:12] + bytes.fromhex("88a8 0005 8100 6007") + frame[12:]


def with_ip_options(frame):
    length = struct.pack(">H", len(frame) - IP_AT + 4)
    return frame[:14] + b"\x46\0" + length + frame[18:34] + b"\1\1\1\0" + frame[34:]


def global_header(frame):
    source, destination = (bytes(10) + b"\xff\xff" + frame[at : at + 4] for at in (26, 30))
    return struct.pack(">IHBB", 6 << 28, len(frame) - TRANSPORT_AT, 0x1B, 1) + source + destination


def roce_v1(frame):
    return frame[:12] + b"\x89\x15" + global_header(frame) + frame[TRANSPORT_AT:]


def infiniband(frame, *, routed=False):
    rest = (global_header(frame) if routed else b"") + frame[TRANSPORT_AT:]
    header = struct.pack(">xBHHH", 3 if routed else 2, frame[33], 2 + len(rest) // 4, frame[29])
    return header + rest + bytes(2)


def erf(payload, kind=21, between=b""):
    header = struct.pack(">8xBBHxxH", kind, 4, 16 + len(between + payload), len(payload))
    return header + between + payload


def tunnel(protocol, payload):
    header = struct.pack(">BxH4xBB2x8x", 0x45, 20 + len(payload), 64, protocol)
    return bytes(12) + b"\x08\0" + header + payload


def gre(header, payload):
    return tunnel(47, bytes.fromhex(header) + payload)


def vxlan(frame):
    return tunnel(17, struct.pack(">HHH2xB7x", 50000, 4789, 16 + len(frame), 8) + frame)


WRAPPINGS = {
    "VLAN tags": (ETHERNET, tagged),
    "IP options": (ETHERNET, with_ip_options),
    "frame check sequence": (ETHERNET, lambda frame: frame + b"\1\2\3\4"),
    "RoCE v1": (ETHERNET, roce_v1),
    "tagged RoCE v1": (ETHERNET, lambda frame: tagged(roce_v1(frame))),
    "VXLAN": (ETHERNET, vxlan),
    "GRE": (ETHERNET, lambda frame: gre("2000 0800 00000001", frame[IP_AT:])),
    "bridged GRE": (ETHERNET, lambda frame: gre("0000 6558", frame)),
    "ERSPAN I": (ETHERNET, lambda frame: gre("0000 88be", frame)),
    "ERSPAN II": (ETHERNET, lambda frame: gre("1000 88be 00000001 10" + "00" * 7, frame)),
    "ERSPAN III": (ETHERNET, lambda frame: gre("1000 22eb 00000001 20" + "00" * 11, frame)),
    "raw IP": (RAW_IP, lambda frame: frame[IP_AT:]),
    "ibdump": (ERF, lambda frame: erf(infiniband(frame))),
    "ibdump, routed one way": (ERF, lambda frame: erf(infiniband(frame, routed=frame[29] == 1))),
    "ERF extension": (ERF, lambda frame: erf(infiniband(frame), 0x80 | 21, bytes(8))),
    "ERF Ethernet": (ERF, lambda frame: erf(frame, 2, bytes(2))),
    "bare InfiniBand": (INFINIBAND, infiniband),
}


@pytest.mark.parametrize("name", WRAPPINGS)
def test_messages_are_found_inside(name, expected):
    link_type, wrap = WRAPPINGS[name]
    capture = read(pcap(map(wrap, FRAMES), link_type))
    assert (summary(capture), capture.warnings) == (expected, [])


def test_tshark_finds_the_same_rejects_in_those_wrappings():
    known = {name: each for name, each in WRAPPINGS.items() if each[0] != INFINIBAND}
    data = b"".join(
        section(link_type=link_type) + packet_blocks(map(wrap, FRAMES[:2]))
        for link_type, wrap in known.values()
    )
    output = run("tshark", "-r-", "-Tfields", "-einfiniband.cm.rej.reason", data=data)
    reasons = dict(zip(known, output.decode().splitlines()[1::2], strict=True))
    assert {name for name, reason in reasons.items() if reason != "0x0008"} == set()


def test_ipv6_extension_headers_are_stepped_over():
    frames = [frame for frame in frames_of(CAPTURES / "ipv6.pcap") if frame[20] == 17]
    extended = [f[:20] + b"\x3c" + f[21:54] + b"\x11" + bytes(7) + f[54:] for f in frames]
    assert len(summary(read(pcap(frames)))) == 3
    assert summary(read(pcap(extended))) == summary(read(pcap(frames)))


@pytest.mark.parametrize("name", ["any-sll.pcap", "any-sll2.pcap"])
def test_packets_shown_twice_are_neither_attempts_nor_retransmissions(name, expected):
    capture = read((CAPTURES / name).read_bytes())
    assert summary(capture) == expected
    assert [each._core.request.transmissions for each in capture.tracker.exchanges] == [1] * 10 + [
        2,
        1,
    ]


@pytest.mark.parametrize("form", ["pcapng", "nsecpcap", "modpcap"])
def test_files_written_by_editcap_are_read(form, expected):
    capture = read(run("editcap", "-F", form, REJECTS, "-"))
    assert summary(capture) == expected
    assert first_time(capture) == first_time(read(WHOLE))


def first_time(capture):
    return capture.tracker.exchanges[0]._core.request.time


def old_packet_block(frame):
    return block(2, struct.pack("<HH4I", 0, 9, 0, 0, len(frame), len(frame)) + frame)


FILES = {
    "big-endian pcap": lambda: pcap(FRAMES, order=">"),
    "big-endian pcapng": lambda: section(">") + packet_blocks(FRAMES, ">"),
    "gzipped pcap": lambda: gzip.compress(WHOLE),
    "gzipped pcapng in two members": lambda: b"".join(
        map(gzip.compress, [PCAPNG[:99], PCAPNG[99:]])
    ),
    "link type with FCS bits": lambda: pcap(FRAMES, 0x24000001),
    "simple packet blocks": lambda: (
        section() + b"".join(block(3, struct.pack("<I", len(f)) + f) for f in FRAMES)
    ),
    "old packet blocks": lambda: section() + b"".join(map(old_packet_block, FRAMES)),
    "unknown blocks": lambda: section() + block(0xBAD, b"x" * 300_000) + packet_blocks(FRAMES),
    "sections that differ": lambda: (
        section(">", RAW_IP)
        + packet_blocks([frame[IP_AT:] for frame in FRAMES[:5]], ">")
        + section()
        + packet_blocks(FRAMES[5:])
    ),
    "interfaces that differ": lambda: (
        section(link_type=RAW_IP)
        + block(1, struct.pack("<HxxI", ETHERNET, 0))
        + packet_blocks(FRAMES, interface=1)
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_file_is_read(name, expected):
    capture = read(FILES[name]())
    assert (summary(capture), capture.warnings) == (expected, [])


def test_times_follow_the_files_clock():
    nanoseconds = pcap(FRAMES, order=">", magic=0xA1B23C4D, time=(7, 250_000_000))
    options = struct.pack("<HHB3x", 9, 1, 0x82) + struct.pack("<HHq", 14, 8, 7)
    quarters = section(options=options) + packet_blocks(FRAMES, ticks=1)
    assert first_time(read(nanoseconds)) == first_time(read(quarters)) == 7.25


def test_capture_sorted_by_a_wrong_clock_gives_the_same_rejects(expected):
    answers_first = sorted(FRAMES, key=lambda frame: -frame[29])
    assert set(summary(read(pcap(answers_first)))) == set(expected)


class Trickle(io.BytesIO):
    def read1(self, size):
        return super().read1(min(size, 7))


@pytest.mark.parametrize("data", [WHOLE, PCAPNG, gzip.compress(WHOLE)], ids=["pcap", "ng", "gzip"])
def test_pipe_that_delivers_a_few_bytes_at_a_time_is_read(data, expected):
    capture, progress = Capture(), []
    capture.read(Trickle(data), progress.append)
    assert (summary(capture), progress[-1]) == (expected, len(data))


def test_lookalikes_are_skipped():
    request = FRAMES[0]

    def changed(at, value):
        return request[:at] + bytes([value]) + request[at + 1 :]

    other_port, tcp, fragment = changed(37, 0), changed(23, 6), changed(21, 9)
    other_qp, rc_send, other_class = (
        changed(49, 9),
        changed(TRANSPORT_AT, 4),
        changed(MAD_AT + 1, 3),
    )
    deep = request
    for _ in range(1200):
        deep = vxlan(deep)
    runts = [request[:size] for size in range(MAD_AT)]
    capture = read(pcap([other_port, tcp, fragment, other_qp, rc_send, other_class, deep, *runts]))
    assert (summary(capture), capture.warnings) == ([], [])


@pytest.mark.parametrize("data", [WHOLE, PCAPNG, gzip.compress(WHOLE)], ids=["pcap", "ng", "gzip"])
def test_file_cut_short_gives_what_it_held_and_a_warning(data, expected):
    capture = read(data[: len(data) * 2 // 3])
    assert summary(capture)[:5] == expected[:5]
    assert capture.warnings == [
        f"the capture is cut short (truncated) after {capture.packets} whole packets"
    ]


def test_gzip_that_lost_only_its_trailer_is_reported(expected):
    capture = read(gzip.compress(WHOLE)[:-3])
    assert summary(capture) == expected
    assert "cut short" in capture.warnings[0]


@pytest.mark.parametrize(
    ("snap", "form"), [(30, "pcap"), (54, "pcap"), (96, "pcapng"), (317, "pcap")]
)
def test_snap_length_is_named_as_the_cause(snap, form):
    with pytest.raises(
        FormatError, match=f"snap length of {snap} bytes cut off {len(cm_frames())} "
    ):
        read(run("editcap", "-F", form, "-s", str(snap), REJECTS, "-"))


def test_snap_length_that_spares_the_messages_is_harmless(expected):
    capture = read(run("editcap", "-s", "318", REJECTS, "-"))
    assert (summary(capture), capture.warnings) == (expected, [])


def test_snap_length_that_cut_only_some_messages_is_a_warning(expected):
    capture = read(PCAPNG + run("editcap", "-Fpcapng", "-s320", CAPTURES / "ipv6.pcap", "-"))
    assert summary(capture) == expected
    assert "snap length of 320 bytes" in capture.warnings[0]


def test_unreadable_interface_beside_a_readable_one_is_a_warning(expected):
    capture = read(section(link_type=127) + packet_blocks([b"radio"]) + PCAPNG)
    assert summary(capture) == expected
    assert "link type 127" in capture.warnings[0]


BAD_FILES = {
    "it is empty": b"",
    "cut short inside its file header": WHOLE[:10],
    "it is text": b"11:14:55.649 IP 198.51.100.1 > 198.51.100.2: UDP, length 280\n",
    "not a pcap or pcapng capture .it starts with 7f 45 4c 46": b"\x7fELF" + bytes(99),
    "zstd -dc": b"\x28\xb5\x2f\xfd" + bytes(99),
    "gzipped twice": gzip.compress(gzip.compress(WHOLE)),
    "gzip compression is damaged": gzip.compress(WHOLE)[:-8] + bytes(8),
    "link type 127": pcap([b"radio"], 127),
    "claims to have 4294967295 bytes, after 2 whole": pcap(FRAMES[:2]) + b"\xff" * 16,
    "block claims to have 0 bytes": PCAPNG + bytes(12),
    "no byte-order mark": PCAPNG[:8] + bytes(99),
    "two lengths": PCAPNG[:-1] + b"\1",
    "undeclared interface": section() + packet_blocks(FRAMES, interface=1),
    "too short for its type": section() + block(6, b""),
    "longer than its pcapng block": section() + block(6, struct.pack("<5I", 0, 0, 0, 9, 9)),
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_bad_file_is_explained(words):
    with pytest.raises(FormatError, match=words):
        read(BAD_FILES[words])


@pytest.mark.parametrize("data", [WHOLE, PCAPNG, gzip.compress(WHOLE)], ids=["pcap", "ng", "gzip"])
@given(
    st.dictionaries(st.integers(0, 1199), st.integers(0, 255), max_size=30), st.integers(0, 1200)
)
def test_damage_anywhere_gives_at_worst_a_format_error(data, damage, size):
    damaged = bytes(damage.get(at, byte) for at, byte in enumerate(data[:size]))
    with contextlib.suppress(FormatError):
        assert len(summary(read(damaged))) <= 12


def test_memory_does_not_follow_the_size_of_the_file(expected):
    traffic = pcap([FRAMES[0][:TRANSPORT_AT] + bytes(8000)] * 20 + FRAMES)[24:]
    stream, capture = io.BytesIO(WHOLE + traffic * 120), Capture()
    tracemalloc.start()
    try:
        capture.read(stream)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert summary(capture) == expected
    assert peak < stream.tell() / 10
