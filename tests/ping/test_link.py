"""Across the lab's link, where packets can be lost and MTUs can differ."""

import os
import re
import signal
import time

import pytest

import rdmapy
from rdmapy._base.counters import Watch
from rdmapy._base.sysfs import SysfsPort
from rdmapy.cli import ping_modes
from rdmapy.measure import channel
from rdmapy.measure.series import paced
from rdmapy.ping.client import Client
from rdmapy.ping.server import PingServer
from tests.support.connections import Child
from tests.support.ping import free_port, our_server, ping_json, rping_server
from tests.support.processes import background, invoke_cli
from tests.support.resources import wait_for_listener

JUMBO = 4200


def test_pings_to_rping_survive_loss(rdma_link):
    with (
        rping_server(rdma_link.b.address) as rping,
        Client(rdma_link.b.address, rping.port, timeout=10) as client,
    ):
        rdma_link.set(loss=0.02)
        assert all(client.ping(30) for _ in range(15))
        rdma_link.set(loss=0)


def test_pings_from_rping_survive_loss(rdma_link):
    with our_server(rdma_link.b.address) as server:
        # Only one way, since a lost connection request would cost four seconds.
        rdma_link.b.set(loss=0.02)
        command = ["rping", "-c", "-V", "-C", "25", "-a", server.address[0], "-p", str(server.port)]
        with background(command) as rping:
            assert rping.wait(80) == 0
        assert server.visits.get(timeout=30).pings == 25


def test_the_time_includes_the_delay_of_the_link(rdma_link):
    with our_server(rdma_link.b.address) as server:
        rdma_link.set(delay=0.02)
        status, result = ping_json("-c", 1, "-p", server.port, rdma_link.b.address)
    assert (status, result["device"]) == (0, rdma_link.a.device)
    assert result["rtt_us"]["min"] > 6 * 20_000  # three round trips


@pytest.mark.needs("roce")
def test_a_sweep_names_the_mtu_of_our_server(rdma_link):
    rdma_link.a.set(mtu=JUMBO)
    rdma_link.b.set(mtu=1500)
    with our_server(rdma_link.b.address) as server:
        done = invoke_cli("ping", "--sweep", "-W", 1.5, "-p", server.port, rdma_link.b.address)
    assert done.returncode == 1
    assert " 1024 bytes: 3 sent, 3 received" in done.stdout
    assert " 2048 bytes: 1 sent, 0 received" in done.stdout
    assert done.stderr.startswith(
        "rdmapy: MTU mismatch: this host sends RDMA packets of up to 4096"
    )
    assert "takes 1024" in done.stderr


@pytest.mark.needs("roce")
def test_a_sweep_finds_a_mismatch_that_rping_says_nothing_of(rdma_link):
    rdma_link.a.set(mtu=JUMBO)
    rdma_link.b.set(mtu=1500)
    with rping_server(rdma_link.b.address, "-S", 65535) as rping:
        status, result = ping_json("--sweep", "-c", 1, "-p", rping.port, rdma_link.b.address)
    assert (status, result["mtu_mismatch"], result["size"]) == (1, True, 2048)
    assert "carries 1024 and loses 2048" in result["error"]["message"]


@pytest.mark.needs("roce")
def test_a_sweep_from_the_smaller_side_passes_and_warns(rdma_link):
    rdma_link.a.set(mtu=1500)
    rdma_link.b.set(mtu=JUMBO)
    with our_server(rdma_link.b.address) as server:
        status, result = ping_json("--sweep", "-c", 1, "-p", server.port, rdma_link.b.address)
    assert (status, result["mtu_mismatch"]) == (0, True)
    assert (result["path_mtu"], result["server_mtu"]) == (1024, 4096)


def test_a_cut_link_is_not_taken_for_a_mismatch(rdma_link):
    rdma_link.set(mtu=JUMBO)
    with our_server(rdma_link.b.address) as server, Client(*server.address, timeout=10) as client:
        client.ping(10)
        client.resize(2048)
        rdma_link.set(loss=1)
        with pytest.raises(rdmapy.TimedOut, match=r"did not answer a ping in 0\.6 s"):
            client.ping(0.6)
        rdma_link.set(loss=0)


@pytest.mark.needs("roce")
def test_a_server_that_has_stalled_is_not_taken_for_a_mismatch(rdma_link):
    rdma_link.set(mtu=JUMBO)
    port = free_port()

    def serve():
        with PingServer(rdma_link.b.address, port) as server:
            server.serve()

    with Child(serve) as server:
        wait_for_listener(port)
        with Client(rdma_link.b.address, port, size=256, timeout=10) as client:
            client.ping(10)
            client.resize(2048)
            os.kill(server.pid, signal.SIGSTOP)
            with pytest.raises(rdmapy.TimedOut, match="did not answer a ping"):
                client.ping(1)


@pytest.mark.needs("roce")
def test_an_idle_client_is_kept_and_one_whose_host_has_vanished_is_dropped(rdma_link, monkeypatch):
    monkeypatch.setattr(channel, "_IDLE_SECONDS", 0.1)
    with our_server(rdma_link.b.address) as server, Client(*server.address, timeout=10) as client:
        time.sleep(0.3)
        client.ping(10)
        monkeypatch.setattr(channel, "_SILENT_SECONDS", 0.5)
        rdma_link.set(loss=1)
        assert "it has gone" in str(server.visits.get(timeout=10).error)
        rdma_link.set(loss=0)


def test_the_counters_show_the_loss_that_a_reliable_connection_hides(rdma_link, monkeypatch):
    def paced_with_loss(*arguments):
        """Only once connected, since a lost message of the handshake would cost four seconds."""
        watch = Watch(SysfsPort(rdma_link.a.device, 1))
        rdma_link.a.set(loss=0.03)
        for sequence in paced(*arguments):
            yield sequence
            if watch.movement().shows_loss:
                break
        rdma_link.set(loss=0)

    monkeypatch.setattr(ping_modes, "paced", paced_with_loss)
    with our_server(rdma_link.b.address) as server:
        options = ["-c", 300, "-i", 0, "-s", "16K", "-W", 30, "-q", "-p", server.port]
        done = invoke_cli("ping", *options, rdma_link.b.address)
    assert done.returncode == 0, done.stderr
    assert re.search(
        rf"of {rdma_link.a.device} port 1 \(the whole .*: packets were lost", done.stdout
    )
    assert re.search(r"(retransmissions|sequence errors): \w+ \+[1-9]", done.stdout)
