"""Where iWARP differs. What is the same is in the other files, which run on it too."""

import ctypes
import time

import pytest

import rdmapy
from tests.support.connections import WAIT, Child, connected, in_thread, unused_port
from tests.support.processes import wait_until
from tests.support.resources import resource_counts

pytestmark = pytest.mark.needs("iwarp")


def test_a_message_beyond_the_receives_ends_the_connection_and_names_recv_depth(rdma_address):
    with connected(rdma_address, server={"recv_depth": 3}) as (client, server):
        for number in range(4):
            client.send(bytes([number]), timeout=WAIT)
        wait_until(lambda: not (client.connected or server.connected))
        assert [server.recv(timeout=WAIT) for _ in range(3)] == [b"\0", b"\1", b"\2"]
        with pytest.raises(rdmapy.Disconnected, match=r"recv_depth messages \(here 3\)"):
            server.recv(timeout=WAIT)
        with pytest.raises(rdmapy.Disconnected, match="recv_depth"):
            client.send(b"")


def test_an_oversize_message_ends_the_connection_and_names_recv_size(rdma_address):
    with connected(rdma_address, server={"recv_size": 16}) as (client, server):
        client.send(bytes(17), timeout=WAIT)
        for end in (server, client):
            with pytest.raises(rdmapy.Disconnected, match="recv_size"):
                end.recv(timeout=WAIT)


def test_a_refused_read_ends_the_connection(rdma_pair):
    client, server = rdma_pair
    with server.pd.allocate(64) as private, pytest.raises(rdmapy.Disconnected):
        client.read(bytearray(64), private.remote, timeout=WAIT)


def test_a_read_into_a_bare_address_names_the_access_that_it_lacks(rdma_pair):
    client, server = rdma_pair
    memory = ctypes.create_string_buffer(8)
    with (
        server.pd.allocate(8, rdmapy.Access.REMOTE_READ) as far,
        client.pd.register_address(ctypes.addressof(memory), 8) as near,
        pytest.raises(ValueError, match="registered with REMOTE_WRITE"),
    ):
        client.read(near, far.remote, timeout=WAIT)


def test_private_data_is_longer_than_on_infiniband_and_has_no_padding(rdma_address):
    options = {"client": {"private_data": b"c" * 251}, "server": {"private_data": b"s"}}
    with connected(rdma_address, **options) as (client, server):
        assert (server.private_data, client.private_data) == (b"c" * 251, b"s")


@pytest.mark.parametrize("data", [b"full", b""])
def test_only_its_data_tells_a_reject_from_a_missing_listener(rdma_address, data):
    with (
        rdmapy.listen(rdma_address, 0) as listener,
        in_thread(lambda: listener.get_request(timeout=WAIT).reject(data)),
        pytest.raises(rdmapy.ConnectionRejected) as caught,
    ):
        rdmapy.connect(*listener.address, timeout=WAIT)
    error = caught.value
    assert (error.private_data, error.reason, error.retryable) == (data, None, not data)


def test_connect_waits_for_a_listener_when_asked(rdma_address):
    port = unused_port(rdma_address)
    with pytest.raises(rdmapy.ConnectionRejected, match="Nothing listens"):
        rdmapy.connect(rdma_address, port)
    with in_thread(rdmapy.connect, rdma_address, port, wait_for_listener=True) as connecting:
        time.sleep(0.3)
        with (
            rdmapy.listen(rdma_address, port) as listener,
            listener.accept(timeout=WAIT),
            connecting.result() as client,
        ):
            assert client.connected


def test_a_client_gives_up_without_waiting_for_the_driver_and_accept_gets_past_it(rdma_address):
    with rdmapy.listen(rdma_address, 0) as listener:
        before = resource_counts()["qp"]
        with pytest.raises(rdmapy.TimedOut):
            rdmapy.connect(*listener.address, timeout=1)
        assert resource_counts()["qp"] > before, "it is the driver's until that gives up too"
        wait_until(lambda: resource_counts()["qp"] == before)
        with (
            in_thread(listener.accept, timeout=WAIT) as accepting,
            rdmapy.connect(*listener.address, timeout=WAIT) as client,
            accepting.result() as server,
        ):
            client.send(b"the second")
            assert server.recv(timeout=WAIT) == b"the second"


def test_a_killed_peer_ends_a_blocked_receive(rdma_address):
    with rdmapy.listen(rdma_address, 0) as listener:

        def sleep_connected():
            with rdmapy.connect(*listener.address):
                time.sleep(60)

        with (
            Child(sleep_connected) as peer,
            listener.accept(timeout=WAIT) as connection,
            in_thread(connection.recv) as receiving,
        ):
            peer.kill()
            assert isinstance(receiving.exception(WAIT), rdmapy.Disconnected)
