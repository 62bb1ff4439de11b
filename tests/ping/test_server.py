import contextlib

import pytest

import rdmapy
from rdmapy.ping.client import Client
from tests.support.ping import OFFER, offer, our_server
from tests.support.processes import background, run
from tests.support.resources import no_leaks

LAB_IPV6 = pytest.param("2001:db8::1", marks=pytest.mark.lab_only)


@pytest.fixture
def server(rdma_address):
    with our_server(rdma_address) as server:
        yield server


def rping(host, port, *options):
    return ["rping", "-c", "-V", "-a", host, "-p", str(port), *map(str, options)]


def still_serves(server):
    with Client(*server.address, timeout=10) as client:
        return client.ping(10) > 0


@pytest.mark.parametrize("host", [None, LAB_IPV6])
def test_rping_validates_the_echo_at_every_size(rdma_address, host):
    with our_server(None) as server:
        for size, count in ((23, 40), (1025, 2), (65535, 2)):
            run(rping(host or rdma_address, server.port, "-S", size, "-C", count), check=True)
            visit = server.visits.get(timeout=10)
            assert (visit.peer[0], visit.pings, visit.error) == (host or rdma_address, count, None)


def test_many_clients_are_served_at_once_and_leave_nothing_behind(rdma_address):
    with no_leaks(), our_server(rdma_address) as server, contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(Client(*server.address, size=23 + 500 * n, timeout=20))
            for n in range(16)
        ]
        for client in clients + clients[::-1]:
            client.ping(10)
        stack.close()
        assert [server.visits.get(timeout=10).pings for _ in clients] == [2] * 16


def test_a_client_that_stops_halfway_holds_up_no_other(server):
    with rdmapy.connect(*server.address) as stuck, offer(stuck, b"text\0"):
        assert stuck.recv(timeout=10) == bytes(16)
        assert still_serves(server)


def test_it_outlives_a_client_that_is_killed(server):
    with background(rping(*server.address, "-v")) as client:
        assert client.stdout.readline().startswith("ping data: rdma-ping-0:")
    assert server.visits.get(timeout=10).pings > 0
    assert still_serves(server)


NONSENSE = {
    b"hello": "message of 5 bytes",
    b"": "message of 0 bytes",
    bytes(2000): "the receive",
    OFFER.pack(0x1000, 1, 2**32 - 1): "offered 4294967295 bytes",
    OFFER.pack(0x1000, 1, 65536): "offered 65536 bytes",
    bytes(16): "offered 0 bytes",
    OFFER.pack(0x1000, 0xBAD, 64): "has ended",
}


def test_it_drops_a_client_that_sends_nonsense_and_goes_on(server):
    for message, complaint in NONSENSE.items():
        with rdmapy.connect(*server.address) as connection:
            with contextlib.suppress(rdmapy.Disconnected):
                connection.send(message)
            visit = server.visits.get(timeout=10)
            with pytest.raises(rdmapy.Disconnected):
                connection.recv(timeout=10)
        assert visit.pings == 0
        # If the client's adapter is the one to object, its disconnect may come first.
        assert complaint in str(visit.error) or (visit.error is None and complaint == "has ended")
    assert still_serves(server)


def test_the_echo_ends_at_the_first_nul_or_with_the_text(server):
    with rdmapy.connect(*server.address) as connection:
        for text, echo in (
            (b"abcdef", b"abcdef.."),
            (b"ab\0def", b"ab\0....."),
            (b"z", b"z......."),
        ):
            with offer(connection, text):
                connection.recv(timeout=10)
            with offer(connection, b"." * 8) as sink:
                connection.recv(timeout=10)
                assert sink.view == echo


def test_it_never_writes_more_than_the_sink_is_said_to_hold(server):
    with rdmapy.connect(*server.address) as connection:
        with offer(connection, b"a long text\0"):
            connection.recv(timeout=10)
        with offer(connection, bytes(12), size=4) as sink:
            assert "4 bytes for an echo of 12" in str(server.visits.get(timeout=10).error)
            assert sink.view == bytes(12)


def test_a_client_too_many_is_told_so(server):
    server.MOST_CLIENTS = 1
    with (
        Client(*server.address, timeout=10),
        pytest.raises(rdmapy.ConnectionRejected, match="too many clients"),
    ):
        Client(*server.address, timeout=10)


def test_closing_disconnects_the_clients(server):
    with Client(*server.address, timeout=10) as client:
        client.ping(10)
        server.close()
        assert server.visits.get_nowait().error is None
        with pytest.raises(rdmapy.Disconnected):
            client.ping(10)
