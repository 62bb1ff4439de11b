import dataclasses
import gzip
import io
import json
import os
import pty
import subprocess
import sys

import pytest
from click.testing import CliRunner

from rdmapy import mad
from rdmapy.cli import main
from tests.mad.packets import (
    CAPTURES,
    MAD_AT,
    REJECTS,
    cm_frames,
    frames_of,
    packet_blocks,
    pcap,
    roce_frames,
    run,
    section,
    with_mad,
)

COMMAND = [sys.executable, "-m", "rdmapy", "decode"]
NVME_REQUEST = bytes.fromhex("0000 0000 2000 1f00")


def decode(*arguments, data=None):
    arguments = ["decode", *map(str, arguments), *([] if data is None else ["-"])]
    return CliRunner().invoke(main, arguments, input=data, catch_exceptions=False)


def connections(*arguments, data=None):
    result = decode("--json", *arguments, data=data)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["connections"]


def brief(connection):
    reject = connection.get("reject", {})
    numbers = [reject[key] for key in ("reason", "message_rejected", "nvme_status") if reject]
    return connection["port"], connection["outcome"], *numbers


def rejected(reason=28, *, port=5000, asked=b"", **options):
    """A capture of one request and its reject."""
    up, down = cm_frames()[:2]
    request = mad.Req.from_mad(mad.Mad.unpack(up[MAD_AT:]))
    request = dataclasses.replace(
        request,
        service_id=mad.service_id(port) if port else 0x0002C90300000001,
        private_data=request.ip_header.pack() + asked,
    )
    reject = mad.Rej.for_message(request, reason, **options)
    return pcap([with_mad(up, request.to_mad()), with_mad(down, reject.to_mad())])


def test_json_gives_each_attempt_with_its_reject():
    assert [brief(connection) for connection in connections(REJECTS)] == [
        (5000, "rejected", 8, 0, None),
        (5001, "rejected", 28, 0, None),
        (5002, "rejected", 35, 0, None),
        (4420, "rejected", 28, 0, 2),
        (4420, "rejected", 28, 0, 4),
        (5007, "rejected", 28, 1, None),
        (5004, "established"),
        (5006, "unreachable"),
        (5005, "resolved"),
        (5005, "unreachable"),
        (5003, "rejected", 4, 2, None),
        (5003, "rejected", 10, 0, None),
    ]


def test_retransmissions_are_one_attempt():
    found = connections(CAPTURES / "loss.pcap")
    assert [(*brief(connection), connection["requests"]) for connection in found] == [
        (5000, "rejected", 8, 0, None, 2),
        (5010, "established", 1),
        (5010, "rejected", 28, 1, None, 1),
        (5011, "rejected", 28, 2, None, 1),
        (5012, "rejected", 4, 2, None, 1),
    ]


def test_each_attempt_gets_one_line():
    result = decode(REJECTS)
    lines = result.stdout.splitlines()
    assert (result.exit_code, result.stderr, len(lines)) == (0, "", 12)
    for index, words in {
        0: "198.51.100.1:38640 -> 198.51.100.2:5000 rejected by the server: reason 8 (invalid",
        1: "reason 28 (consumer defined); data 'busy'",
        4: "NVMe status 4 (invalid host SQ size)",
        5: "reply rejected by the client",
        6: "established; closed by the client",
        7: "look-up unreachable: status 1",
        8: "look-up resolved: QP 0x321",
        10: "client, which gave up: reason 4 (timeout); info guid=80f7:8eff:fe3a:280b",
    }.items():
        assert words in lines[index]


def test_the_traffic_class_of_a_request_is_shown():
    frame = cm_frames()[0]
    at = MAD_AT + 24 + 52 + 40  # in the primary path
    data = pcap([frame[:at] + b"\x68" + frame[at + 1 :]])
    assert decode(data=data).stdout.endswith("; traffic class 104 (DSCP 26)\n")
    assert connections(data=data)[0]["traffic_class"] == 104


def test_ipv6_hosts_are_bracketed():
    assert "-> [2001:db8:1::2]:5020 rejected" in decode(CAPTURES / "ipv6.pcap").stdout


def test_verbose_lists_the_messages():
    lines = decode("-v", CAPTURES / "loss.pcap").stdout.splitlines()
    assert lines[1].split()[:4] == ["frame", "1", "client", "REQ"]
    assert lines[1].endswith("sent 2 times")
    messages = connections("-v", CAPTURES / "loss.pcap")[2]["messages"]
    assert [(each["frame"], each["type"], each["transmissions"]) for each in messages] == [
        (21, "REQ", 1),
        (23, "REP", 2),
        (27, "MRA", 1),
        (28, "REJ", 1),
    ]
    assert messages[0]["fields"]["primary_path"]["remote_gid"] == "::ffff:198.51.100.2"


def test_reject_information_is_shown():
    data = rejected(26, info=mad.RejectInfo(mtu=1024))
    assert "(invalid MTU); info mtu=1024" in decode(data=data).stdout
    (connection,) = connections(data=rejected(25, info=mad.RejectInfo(gid="fe80::7")))
    assert connection["reject"]["info"] == {"gid": "fe80::7"}


@pytest.mark.parametrize(
    ("reason", "port", "asked", "answer", "status"),
    [
        (28, 4420, b"", b"\0\0\6\0", 6),
        (28, 4420, b"", b"\0\0\x63\0", 99),
        (28, 4421, NVME_REQUEST, b"\0\0\6\0", 6),
        (28, 4420, NVME_REQUEST, b"busy", None),
        (28, 4420, NVME_REQUEST, b"", None),
        (8, 4420, NVME_REQUEST, b"\0\0\6\0", None),
        (28, 5000, b"", b"\0\0\6\0", None),
        (28, 5000, b"version1", b"\0\0\6\0", None),
        (28, 5000, NVME_REQUEST + b"and more", b"\0\0\6\0", None),
        (28, 5000, NVME_REQUEST, b"\0\0\6\0more", None),
    ],
)
def test_reject_data_is_an_nvme_status_only_where_nvme_is_spoken(
    reason, port, asked, answer, status
):
    (connection,) = connections(data=rejected(reason, port=port, asked=asked, private_data=answer))
    assert connection["reject"]["nvme_status"] == status


def test_peers_text_cannot_drive_the_terminal():
    output = decode("-v", data=rejected(asked=b"\x1b[2J", private_data=b"\x1b[2J\n")).stdout
    assert "\x1b" not in output
    assert "data 1b 5b 32 4a 0a" in output


def test_service_without_a_port_is_shown_by_its_id():
    assert "198.51.100.2 service 0x0002c90300000001 " in decode(data=rejected(port=None)).stdout


def test_reject_without_its_request_is_shown():
    data = pcap(cm_frames()[1:2])
    assert [brief(each) for each in connections(data=data)] == [(None, "rejected", 8, 0, None)]
    assert "the request is not in the capture" in decode(data=data).stdout


def test_reject_that_its_receiver_would_ignore_is_pointed_out():
    request, reject = cm_frames()[:2]
    of_a_reply = reject[: MAD_AT + 24] + b"\1" + reject[MAD_AT + 25 : MAD_AT + 32] + b"\x40"
    output = decode("-v", data=pcap([request, of_a_reply + reject[MAD_AT + 33 :]])).stdout
    assert "unanswered" in output
    assert "rejects that their receiver would ignore: 1" in output


def test_absurd_time_is_left_out():
    far_future = section(options=b"\x0e\0\x08\0" + b"\x7f" * 8)
    assert decode(data=far_future + packet_blocks(cm_frames()[:1])).stdout.startswith("--:--")


def test_capture_without_attempts_says_what_it_held():
    data_only = [frame for frame in roce_frames() if frame not in cm_frames()]
    no_roce = [frame for frame in frames_of(REJECTS) if frame not in roce_frames()]
    assert "before the capture began" in decode(data=pcap(data_only)).stdout
    assert "None is RoCE or InfiniBand" in decode(data=pcap(no_roce)).stdout
    assert connections(data=pcap([])) == []


def test_file_cut_short_succeeds_with_a_warning():
    result = decode("--json", data=REJECTS.read_bytes()[:-10])
    document = json.loads(result.stdout)
    assert (result.exit_code, len(document["connections"])) == (0, 12)
    assert result.stderr == f"rdmapy: warning: {document['warnings'][0]}\n"
    assert "cut short" in result.stderr


def test_damaged_file_fails_after_showing_what_it_held():
    result = decode("--json", data=REJECTS.read_bytes() + b"\xff" * 16)
    document = json.loads(result.stdout)
    assert (result.exit_code, len(document["connections"])) == (2, 12)
    assert "standard input: it is damaged" in document["error"]["message"]


def test_snap_length_is_an_error_that_names_it():
    result = decode(data=run("editcap", "-s", "128", REJECTS, "-"))
    assert (result.exit_code, result.stdout) == (2, "")
    assert "snap length of 128 bytes" in result.stderr


@pytest.mark.parametrize(
    ("path", "words"),
    [(CAPTURES / "none", "No such file"), (CAPTURES, "Is a directory"), (__file__, "it is text")],
)
def test_unusable_file_is_one_line_on_standard_error(path, words):
    result = decode(path)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert f"{path}: {words}" in result.stderr


def test_interrupt_shows_what_had_arrived():
    class InterruptedAtTheEnd(io.BytesIO):
        def read1(self, size):
            if data := super().read1(size):
                return data
            raise KeyboardInterrupt

    result = decode(data=InterruptedAtTheEnd(REJECTS.read_bytes()))
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, 12)
    assert "interrupted after" in result.stderr


def test_gzip_is_read_from_a_real_pipe():
    data = gzip.compress(REJECTS.read_bytes())
    result = subprocess.run([*COMMAND, "-"], input=data, capture_output=True, timeout=30)
    assert (result.returncode, result.stderr, result.stdout.count(b"\n")) == (0, b"", 12)


def test_progress_is_shown_on_a_terminal_and_then_erased():
    screen, terminal = pty.openpty()
    try:
        result = subprocess.run(
            [*COMMAND, REJECTS], stdout=subprocess.PIPE, stderr=terminal, timeout=30
        )
        os.set_blocking(screen, False)
        shown = os.read(screen, 4096).decode()
    finally:
        os.close(screen)
        os.close(terminal)
    assert result.stdout.count(b"\n") == 12
    assert shown.startswith("\rReading: ")
    assert "%" in shown
    assert shown.endswith(" \r")


@pytest.mark.parametrize(
    ("limit", "words"),
    [("MAX_ATTEMPTS", "3 connection attempts"), ("MAX_MESSAGES", "3 connection messages")],
)
def test_what_was_read_before_a_limit_is_shown(monkeypatch, limit, words):
    whole = connections(REJECTS)
    monkeypatch.setattr(f"rdmapy.mad.capture.{limit}", 3)
    result = decode("--json", REJECTS)
    document = json.loads(result.stdout)
    assert result.exit_code == 2
    assert document["connections"] == whole[: 3 if limit == "MAX_ATTEMPTS" else 2]
    assert f"beyond the limit of {words}" in document["error"]["message"]


def test_a_section_has_a_limit_on_interfaces():
    start = section() + packet_blocks(cm_frames()[:2])
    interface = section()[28:]
    assert len(connections(data=start + interface * 65_535)) == 1
    result = decode(data=start + interface * 65_536)
    assert (result.exit_code, result.stdout.count("rejected")) == (2, 1)
    assert "limit of 65,536 interfaces" in result.stderr


@pytest.mark.parametrize("frames", [[], cm_frames()], ids=["empty", "full"])
def test_streamed_json_is_laid_out_as_any_other(frames):
    printed = decode("--json", "-v", data=pcap(frames)).stdout
    assert printed == json.dumps(json.loads(printed), indent=2) + "\n"
