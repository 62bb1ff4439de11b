"""iWARP's connection set-up, in a capture of Soft-iWARP and in built frames."""

import contextlib
import json

import dpkt
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from rdmapy.cli import main
from rdmapy.errors import FormatError
from rdmapy.mad.mpa_report import describe_attempt
from rdmapy.mad.report import format_lines
from tests.mad.packets import CAPTURES, cm_frames, frames_of, pcap, read, run

CAPTURE = CAPTURES / "iwarp.pcap"
FIN, SYN, RST, ACK = 1, 2, 4, 16
REJECT, ENHANCED = 0x20, 0x10


def decode(data, *options):
    return CliRunner().invoke(main, ["decode", *options, "-"], input=data, catch_exceptions=False)


def connections(frames):
    return json.loads(decode(pcap(frames), "--json", "-v").stdout)["connections"]


def message(kind, data=b"", flags=0, revision=1):
    return (
        b"MPA ID %s Frame" % kind + bytes([flags, revision]) + len(data).to_bytes(2, "big") + data
    )


def segment(data=b"", *, up=True, seq=1, flags=ACK, port=5000, tos=0, ipv6=False, id=0):
    order = 1 if up else -1
    source_port, port = (40000, port)[::order]
    tcp = dpkt.tcp.TCP(sport=source_port, dport=port, seq=seq, flags=flags, data=data)
    prefix = bytes.fromhex("20010db8" + "00" * 11 if ipv6 else "c00002")
    source, destination = (prefix + b"\1", prefix + b"\2")[::order]
    if ipv6:
        ip = dpkt.ip6.IP6(src=source, dst=destination, nxt=6, plen=len(tcp), data=tcp)
        ip.fc = tos
    else:
        ip = dpkt.ip.IP(src=source, dst=destination, p=6, tos=tos, id=id, data=tcp)
    return bytes(dpkt.ethernet.Ethernet(type=0x86DD if ipv6 else 0x800, data=ip)) + b"\xff" * 4


def test_each_attempt_of_soft_iwarp_gets_its_line():
    lines = [line.split(" -> ")[1] for line in decode(CAPTURE.read_bytes()).stdout.splitlines()]
    assert [line.removeprefix("198.51.100.2:") for line in lines] == [
        "17100 iWARP established; closed by the client",
        "5001 iWARP rejected by the server; data 'busy'",
        "4420 iWARP rejected by the server; NVMe status 2 (invalid record format)",
        "5003 iWARP unanswered: no answer is in the capture; closed by the client",
    ]


def test_tshark_reads_the_same_messages():
    names = ["frame.number", *(f"iwarp_mpa.{n}" for n in ("rev", "rej_flag", "pdlength"))]
    options = ["--disable-protocol", "nvme-tcp", "-Yiwarp_mpa.rev", "-Tfields"]
    table = run("tshark", "-r", CAPTURE, *options, *(f"-e{name}" for name in names)).decode()
    theirs = table.replace("True", "1").replace("False", "0").splitlines()
    assert [list(map(int, row.split())) for row in theirs] == [
        [each["frame"], *(each["fields"][name] for name in ("revision", "rejected", "length"))]
        for connection in connections(frames_of(CAPTURE))
        for each in connection["messages"]
    ]


@pytest.mark.parametrize(
    ("revision", "flags", "data", "depths"),
    [(1, 0, "8003c004", []), (1, ENHANCED, "8003c004", []), (2, 0, "8003c004", []),
     (2, ENHANCED, "", [3, 4])],
)  # fmt: skip
def test_only_an_enhanced_revision_2_begins_with_read_depths(revision, flags, data, depths):
    (attempt,) = connections([segment(message(b"Req", b"\x80\3\xc0\4", flags, revision))])
    fields = attempt["messages"][0]["fields"]
    assert (attempt["mpa_revision"], fields["private_data"]) == (revision, data)
    assert [fields[n] for n in ("responder_resources", "initiator_depth") if n in fields] == depths


@pytest.mark.parametrize("ipv6", [False, True])
def test_a_reject_has_the_keys_of_roce_and_keeps_its_place_in_the_file(ipv6):
    asked = segment(message(b"Req", b"\0\0\0\0\x20\0\x1f"), tos=106, ipv6=ipv6)
    refused = segment(message(b"Rep", b"\0\0\6\0", REJECT), up=False, ipv6=ipv6)
    roce, iwarp, _ = connections([*cm_frames()[:2], asked, refused, *cm_frames()[2:3]])
    assert (iwarp.keys(), iwarp["reject"].keys()) == (roce.keys(), roce["reject"].keys())
    assert (iwarp["reject"]["reason"], iwarp["reject"]["nvme_status"]) == (None, 6)
    assert (iwarp["server"], iwarp["port"]) == ("2001:db8::2" if ipv6 else "192.0.2.2", 5000)
    assert decode(pcap([asked])).stdout.endswith("; traffic class 106 (DSCP 26, ECN 2)\n")


def test_segments_are_joined_and_a_copy_is_no_retransmission():
    whole, start = message(b"Req", b"in two parts"), 2**32 - 5
    first, again = (segment(whole[:23], seq=start, id=number) for number in (1, 2))
    rest = segment(whole[23:] + b"what follows", seq=18)
    (attempt,) = connections([first, first, again, rest, segment(up=False, flags=RST)])
    assert bytes.fromhex(attempt["messages"][0]["fields"]["private_data"]) == b"in two parts"
    assert [attempt[key] for key in ("requests", "outcome", "closed_by")] == [
        2, "unanswered", "server"
    ]  # fmt: skip


def test_ports_that_are_used_again_start_a_new_attempt_but_later_data_does_not():
    ask, reply = message(b"Req"), segment(message(b"Rep"), up=False)
    frames = [reply, segment(flags=SYN), segment(ask), reply, segment(ask, seq=900)]
    found = connections([*frames, segment(flags=FIN), segment(ask, seq=7000)])
    assert [(each["requests"], each["outcome"]) for each in found] == [
        (0, "established"), (1, "established"), (1, "unanswered"),
    ]  # fmt: skip


@pytest.mark.parametrize("snap", [80, 91])
def test_a_snap_length_is_named(snap):
    result = decode(run("editcap", "-s", str(snap), CAPTURE, "-"))
    assert f"snap length of {snap} bytes" in result.stderr


def test_attempts_and_their_private_data_have_limits(monkeypatch):
    monkeypatch.setattr("rdmapy.mad.capture.MAX_ATTEMPTS", 2)
    frames = [segment(message(b"Req", b"x" * 9000), port=port) for port in (1, 2, 3)]
    assert [len(c["messages"][0]["fields"]["private_data"]) for c in connections(frames)] == [
        1024
    ] * 2
    assert "limit of 2 connection attempts" in decode(pcap(frames)).stderr


@given(st.dictionaries(st.integers(0, 110), st.integers(0, 255), max_size=8), st.integers(0, 110))
def test_a_damaged_frame_gives_at_worst_a_format_error(damage, size):
    frames = frames_of(CAPTURE)[21:25]
    damaged = [bytes(damage.get(at, byte) for at, byte in enumerate(f[:size])) for f in frames]
    with contextlib.suppress(FormatError):
        for attempt in read(pcap([*damaged, *frames, *damaged])).iwarp.attempts:
            described = describe_attempt(attempt, verbose=True, find_nvme_status=lambda *_: None)
            assert "iWARP" in "\n".join(format_lines(described))


def test_a_repeated_answer_to_the_syn_does_not_split_an_attempt():
    """The server sends it again if the client's first packets are lost."""
    agreed, ask = segment(up=False, seq=0, flags=SYN | ACK), message(b"Req")
    frames = [segment(seq=0, flags=SYN), agreed, segment(ask, id=1), agreed, segment(ask, id=2)]
    (attempt,) = connections([*frames, segment(message(b"Rep"), up=False)])
    assert (attempt["requests"], attempt["outcome"]) == (2, "established")


@pytest.mark.parametrize("kind", [b"Req", b"Rep"])
def test_a_segment_from_a_port_to_itself_is_no_attempt(kind):
    frame = segment(message(kind), port=40000).replace(b"\xc0\0\2\2", b"\xc0\0\2\1")
    assert connections([frame]) == []
