"""One rule for names, interfaces and devices, at every entry point."""

import contextlib
import ctypes
import errno
import os
import socket
import time

import pytest

import rdmapy
from rdmapy import nvme
from rdmapy._base.waiting import pause, run
from rdmapy.cm import names
from tests.support import processes
from tests.support.connections import WAIT, connected, in_thread
from tests.support.hosts import descriptors_left, in_child, replace_files
from tests.support.processes import invoke_cli

HERE = "192.0.2.1"


@pytest.mark.lab_only
def test_an_interface_or_a_device_stands_for_its_best_address(rdma_device):
    for name in ("lab0", rdma_device.name, f"{rdma_device.name}:1"):
        with connected(name, client={"source": name}) as (client, _):
            assert client.address[0] == client.peer[0] == HERE
    with connected("2001:db8::1", client={"source": "lab0"}) as (client, _):
        assert client.address[0] == "2001:db8::1"
    with nvme.Target("lab0", 0) as target:
        assert target.address == target.add_port(rdma_device.name).address == HERE
    for command in ("ping -c 1", "doctor", "bench -s 64 -t 0.01"):
        assert invoke_cli(*command.split(), "-I", "lab0").returncode == 0
    with pytest.raises(rdmapy.AddressError, match=f"RDMA addresses are: {HERE}"):
        rdmapy.connect(HERE, 1, source="lo")


@pytest.mark.needs("datagrams")
@pytest.mark.lab_only
def test_an_interface_is_the_source_of_datagrams_and_plain_queue_pairs(rdma_device):
    link_local = str(rdma_device.port().gids[0])
    for name, host in (("lab0", HERE), (rdma_device.name, link_local)):
        assert invoke_cli("ping", "--gsi", "-c", 1, "-W", 10, "-I", name, host).returncode == 0
    pd, cq = rdma_device.create_pd(), rdma_device.create_cq(1)
    assert str(pd.create_qp(rdmapy.QPType.RC, cq, source="lab0").endpoint.gid.ipv4_mapped) == HERE


@pytest.mark.lab_only
def test_a_mistyped_interface_or_port_is_not_blamed_on_the_resolver_alone(rdma_device):
    with pytest.raises(rdmapy.AddressError, match="Nor has this host an interface or an RDMA dev"):
        rdmapy.connect(HERE, 1, source="labO")
    with pytest.raises(rdmapy.AddressError, match=r"has no port '9', only 1$"):
        rdmapy.listen(f"{rdma_device.name}:9", 0)
    with pytest.raises(TypeError, match="source must be"):
        rdmapy.connect(HERE, 1, source=5)
    with pytest.raises(ValueError, match=r"or an interface of the port \(.+\), not 'lo'"):
        rdma_device.create_pd().create_qp(rdmapy.QPType.RC, rdma_device.create_cq(1), source="lo")


@pytest.mark.lab_only
def test_debian_s_loopback_line_is_passed_over_everywhere():
    def check():
        replace_files(hosts=f"127.0.1.1 me\n{HERE} me\n", **{"host.conf": "multi on\n"})
        with rdmapy.CMChannel() as channel:
            bound, calling = channel.create_id(), channel.create_id()
            bound.bind("me")
            calling.resolve_address("me", 1)
            assert bound.address[0] == calling.peer[0] == HERE
        with nvme.Target("me", 0) as target:
            target.add_port()
            entries = nvme.discover("me", port=target.port, source="me")
            assert (target.address, [entry.address for entry in entries]) == ("me", [HERE] * 3)
        assert invoke_cli("doctor", "-I", "me", "me").returncode == 0

    in_child(check)


@pytest.mark.needs("roce")
def test_a_silent_first_address_costs_a_share_of_the_timeout(rdma_link):
    def check():
        replace_files(hosts=f"{rdma_link.b.address} far\n{HERE} far\n")
        # Not by gai.conf, which a process reads only once.
        look_up = socket.getaddrinfo
        socket.getaddrinfo = lambda *name, **options: sorted(
            look_up(*name, **options), key=lambda found: found[4][0] == HERE
        )
        assert socket.getaddrinfo("far", 1)[0][4][0] == rdma_link.b.address
        names._SECONDS_FOR_A_TURN = 1
        with rdmapy.listen(HERE, 0) as listener, in_thread(listener.accept, timeout=WAIT):
            assert rdmapy.connect("far", listener.address[1], timeout=WAIT).peer[0] == HERE
        assert invoke_cli("doctor", "far").returncode == 0

    rdma_link.set(loss=1)
    in_child(check)


def test_a_slow_server_is_called_again_with_the_time_that_is_left(monkeypatch):
    def attempt(peer, deadline):
        calls.append(peer)
        if peer == "unreachable":
            raise rdmapy.AddressError("no route")
        if deadline - time.monotonic() > 1:
            return peer
        yield from pause(deadline)
        raise rdmapy.TimedOut("silence")

    monkeypatch.setattr(names, "_SECONDS_FOR_A_TURN", 0.01)
    calls, peers = [], ["slow", "unreachable"]
    assert run(names.try_each(peers, attempt, time.monotonic() + 60)) == "slow"
    assert calls == ["slow", "unreachable", "slow"]
    with pytest.raises(rdmapy.TimedOut):
        run(names.try_each(peers[::-1], attempt, time.monotonic() + 0.01))


@pytest.mark.device
def test_listening_on_a_name_has_a_timeout(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: time.sleep(1) or [])
    with pytest.raises(rdmapy.TimedOut, match="did not resolve"):
        rdmapy.listen("slow", 0, timeout=0.05)
    with rdmapy.CMChannel() as channel, pytest.raises(rdmapy.TimedOut, match="did not resolve"):
        channel.create_id().bind("slow", timeout=0.05)


@pytest.mark.needs("roce")
@pytest.mark.lab_only
def test_a_pod_announces_its_own_gid(rdma_device):
    def check():
        assert ctypes.CDLL(None).setns(os.open("/run/netns/pod", os.O_RDONLY), 0) == 0
        device = rdmapy.open_device(name)
        processes.wait_until(lambda: "::ffff:192.0.2.51" in map(str, device.port().gids))
        qp = device.create_pd().create_qp(rdmapy.QPType.RC, device.create_cq(1))
        assert str(qp.endpoint.gid.ipv4_mapped) == "192.0.2.51"

    name = rdma_device.name
    script = """modprobe macvlan; ip netns add pod
        ip link add pod link lab0 netns pod type macvlan mode bridge
        ip -n pod address add 169.254.0.9/16 dev pod; ip -n pod address add 192.0.2.51/24 dev pod
        ip -n pod link set pod up"""
    try:
        processes.run(["sh", "-ec", script], check=True)
        in_child(check)
    finally:
        processes.run(["sh", "-c", "ip -n pod link delete pod; ip netns delete pod"])


@pytest.mark.device
@pytest.mark.parametrize("spare", range(4))
def test_a_lack_of_descriptors_is_never_reported_as_absence(rdma_device, rdma_pair, spare):
    zoned = f"fe80::1%{socket.if_nameindex()[-1][1]}"

    def connect(host):
        with contextlib.suppress(rdmapy.ConnectionRejected, rdmapy.TimedOut):
            rdmapy.connect(host, 1, timeout=0.05)

    calls = [
        rdmapy.list_devices,
        rdmapy.local_addresses,
        rdma_device.port,
        lambda: rdmapy.open_device(rdma_device.name).close(),
        lambda: connect(rdma_pair[0].peer[0]),
        lambda: connect(zoned),
    ]
    for call in calls:
        expected = call()
        with descriptors_left(spare):
            try:
                result = call()
            except (OSError, rdmapy.RdmaError) as error:
                result = error
        assert result == expected or os.strerror(errno.EMFILE) in str(result)
