"""Errors name the cause that was observed, and advise only what can be done."""

import importlib
import math
import pkgutil
import sys
from pathlib import Path

import pytest

import rdmapy
from rdmapy import QPState, QPType
from rdmapy._base.waiting import deadline_after
from tests.support.capabilities import OLDER_KERNEL
from tests.support.connections import WAIT, connected
from tests.support.ping import ping_json
from tests.support.processes import invoke_cli, run

# Each of these is caught before it reaches a caller, or belongs to a command.
INTERNAL = {
    "CutShort",
    "MtuMismatch",
    "Refusal",
    "NeverStarted",
    "NoUsableNamespace",
    "UnknownMessage",
}
MAP_HUGETLB = 0x40000


def test_every_error_shows_a_public_class():
    for module in pkgutil.walk_packages(rdmapy.__path__, "rdmapy."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    kinds = [rdmapy.RdmaError]
    for kind in kinds:
        kinds += kind.__subclasses__()
        if kind.__module__.startswith("rdmapy") and kind.__name__ not in INTERNAL:
            assert kind.__name__ in getattr(importlib.import_module(kind.__module__), "__all__", ())


def test_any_timeout_is_taken_or_refused_for_what_it_is():
    assert deadline_after(10**400) == math.inf
    with pytest.raises(ValueError, match="must be a number of seconds, but is nan"):
        deadline_after(math.nan)
    with pytest.raises(ValueError, match="must not be negative"):
        deadline_after(-(10**400))


@pytest.mark.needs("remote_errors")
def test_too_long_a_message_names_recv_size(rdma_pair):
    client, server = rdma_pair
    with pytest.raises(rdmapy.ConnectionFailed, match="recv_size"):
        client.send(bytes(4096), timeout=10**400)
    with pytest.raises(rdmapy.Disconnected):
        server.recv(timeout=WAIT)


def test_a_connection_s_queue_pair_advises_no_option_that_connect_lacks(rdma_pair):
    qp = rdma_pair[0].qp
    buffer = qp.pd.allocate(1024)
    with pytest.raises(ValueError, match=r"can be sent inline$"):
        qp.post_send(buffer, flags=rdmapy.SendFlags.INLINE)
    with pytest.raises(ValueError, match=r"that this queue takes$"):
        qp.post_send([buffer] * 5)
    with pytest.raises(rdmapy.QueueFull, match=r"poll the completion queue\.$"):
        [qp.post_send(buffer) for _ in range(100)]


@pytest.mark.needs("immediate_data")
def test_a_write_with_immediate_data_arrives_as_an_empty_message(rdma_pair):
    client, server = rdma_pair
    far = server.pd.allocate(2, rdmapy.Access.REMOTE_WRITE)
    client.qp.post_write(client.pd.register(b"hi"), far.remote, immediate=7).wait(timeout=WAIT)
    assert (server.recv(timeout=WAIT), far.view) == (b"", b"hi")


@pytest.mark.needs("datagrams")
def test_a_reset_queue_pair_is_told_the_state_that_it_needs(rdma_device):
    pd = rdma_device.create_pd()
    qp = pd.create_qp(QPType.UD, rdma_device.create_cq(4))
    qp.modify(state=QPState.RESET)
    with pytest.raises(ValueError, match="Move it to INIT"):
        qp.post_recv(pd.allocate(64))


@pytest.mark.needs("gsi")
def test_a_gsi_ping_counts_no_loss_for_a_partition_that_it_is_not_in(rdma_address):
    status, result = ping_json("--gsi", "-c", 1, "--pkey", "0x8765", rdma_address)
    assert (status, result["sent"]) == (1, 0)


@pytest.mark.lab_only
def test_a_slow_set_up_on_roce_blames_no_subnet_manager(rdma_address):
    for wait in (1e-6, 0.002, 0.01, 0.03):
        said = invoke_cli("ping", "--gsi", "-c", 1, "-W", wait, rdma_address).stderr
        assert "subnet manager" not in said
        assert f"{rdma_address}:0" not in said


@pytest.mark.needs("roce")
def test_an_mtu_that_differs_is_suggested_and_the_peer_is_not_blamed(rdma_link):
    rdma_link.b.set(mtu=1500)
    with connected(rdma_link.b.address, server={"recv_size": 8192}) as (client, _):
        if OLDER_KERNEL:  # its driver keeps trying, and reports nothing
            with pytest.raises(rdmapy.TimedOut) as caught:
                client.send(bytes(8192), timeout=1)
        else:
            with pytest.raises(rdmapy.Disconnected, match="MTU") as caught:
                client.send(bytes(8192), timeout=60)
        assert "by the peer" not in str(caught.value)


@pytest.mark.needs("roce")
def test_an_address_that_was_removed_is_named(rdma_link):
    with connected(rdma_link.b.address) as (client, _):
        run(["ip", "-4", "address", "flush", "dev", rdma_link.a.interface], check=True)
        with pytest.raises(rdmapy.Disconnected, match="is no longer an address of this host"):
            client.send(b"lost", timeout=60)


@pytest.mark.lab_only
def test_a_huge_page_that_fork_safety_keeps_from_being_registered_is_explained():
    program = f"""import mmap, rdmapy
pages = mmap.mmap(-1, 2 << 20, flags=mmap.MAP_PRIVATE | {MAP_HUGETLB})
rdmapy.open_device().create_pd().register(memoryview(pages)[8192:65536])"""
    reserve = Path("/proc/sys/vm/nr_hugepages")
    reserve.write_text("1")
    try:
        done = run(["env", "RDMAV_FORK_SAFE=1", sys.executable, "-c", program])
    finally:
        reserve.write_text("0")
    # Later releases of libibverbs ignore the variable.
    assert done.returncode == 0 or "set RDMAV_HUGEPAGES_SAFE=1" in done.stderr
