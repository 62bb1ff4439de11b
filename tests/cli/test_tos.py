"""`--tos`, as a capture of the link sees it."""

import json

import dpkt
import pytest

from tests.support.processes import RDMAPY, background, invoke_cli

RC_OPCODES = range(0x20)


def classes_in(path, opcodes=RC_OPCODES):
    """Those of the client's packets, and those of the server's."""
    classes = {1: set(), 2: set()}
    with open(path, "rb") as file:
        for _, frame in dpkt.pcap.Reader(file):
            if (ip := dpkt.ethernet.Ethernet(frame).ip).udp.data[0] in opcodes:
                classes[ip.src[-1]].add(ip.tos)
    return classes[1], classes[2]


@pytest.mark.parametrize("command", ["nvme discover", "nvme serve"])
@pytest.mark.parametrize("value", ["256", "-1", "af31"])
def test_what_is_no_byte_is_bad_usage(command, value):
    done = invoke_cli(*command.split(), "--tos", value)
    assert done.returncode == 2
    assert "--tos" in done.stderr


@pytest.mark.needs("roce")
def test_the_nvme_commands_mark_their_packets(rdma_link, tmp_path):
    where = ["-a", rdma_link.b.address, "-n", "nqn.2026-12.test:marked", "--json"]
    with background([*RDMAPY, "nvme", "serve", *where, "--tos", "32"]) as server:
        assert server.stdout.readline().startswith("{")
        with rdma_link.capture(tmp_path / "link.pcap"):
            for command in (["discover"], ["identify"], ["perf", "--count", 1, "--depth", 1]):
                done = invoke_cli("nvme", *command, *where, "-T", "0x68")
                assert done.returncode == 0, done.stderr
    assert classes_in(tmp_path / "link.pcap") == ({104}, {32})
    assert json.loads(done.stdout)["counters"]["device"] == rdma_link.a.device
