import concurrent.futures
import contextlib
import signal

import pytest

import rdmapy
from rdmapy.ping import protocol
from rdmapy.ping.client import Client
from tests.support.ping import rping_server
from tests.support.resources import no_leaks

LAB_IPV6 = pytest.param("2001:db8::1", marks=pytest.mark.lab_only)


@pytest.mark.parametrize("host", [None, LAB_IPV6])
def test_rping_echoes_every_size(rdma_address, host):
    host = host or rdma_address
    with rping_server(host, "-S", 65535) as rping:
        with Client(host, rping.port, timeout=10) as client:
            for size in (23, 64, 1024, 1025, 4097, 65535, 24):
                client.resize(size)
                assert 0 < client.ping(10) < 10
            assert (client.peer, client.server_mtu) == ((host, rping.port), None)
        rping.wait(10)


def test_rping_reads_the_text_that_it_would_have_sent_for_longer_than_a_queue(rdma_address):
    with rping_server(rdma_address, "-v") as rping:
        with Client(rdma_address, rping.port, size=23, timeout=10) as client:
            for _ in range(40):
                client.ping(10)
        lines = rping.communicate(timeout=10)[0].splitlines()
    assert lines[0] == "server ping data: rdma-ping-0: ABCDEFGHI"
    assert lines[39] == "server ping data: rdma-ping-39: hijklmno"


def test_an_rping_server_with_a_smaller_buffer_gets_a_hint(rdma_address):
    with (
        rping_server(rdma_address) as rping,
        Client(rdma_address, rping.port, size=200, timeout=10) as client,
        pytest.raises(rdmapy.RdmaError, match="needs -S 200"),
    ):
        client.ping(3)


def test_a_server_that_hangs_times_out_and_one_that_dies_is_noticed(rdma_address):
    with no_leaks():
        for how, error in (signal.SIGSTOP, rdmapy.TimedOut), (signal.SIGKILL, rdmapy.Disconnected):
            with (
                rping_server(rdma_address) as rping,
                Client(rdma_address, rping.port, timeout=10) as client,
            ):
                client.ping(10)
                rping.send_signal(how)
                with pytest.raises(error):
                    client.ping(0.3 if how == signal.SIGSTOP else 10)


@contextlib.contextmanager
def client_of(address, serve):
    """A client whose server is `serve(connection)`."""

    def accept_and_serve():
        with listener.accept(timeout=10) as connection, contextlib.suppress(rdmapy.Disconnected):
            serve(connection)
            connection.recv(timeout=10)

    with rdmapy.listen(address, 0) as listener, concurrent.futures.ThreadPoolExecutor() as pool:
        served = pool.submit(accept_and_serve)
        with Client(*listener.address, timeout=10) as client:
            yield client
        served.result()


def test_one_wrong_byte_in_the_echo_is_found(rdma_address):
    def corrupt(connection):
        text = bytearray(64)
        connection.read(text, protocol.unpack_offer(connection.recv()))
        connection.send(bytes(16))
        text[40] ^= 1
        connection.write(text, protocol.unpack_offer(connection.recv()))
        connection.send(bytes(16))

    with (
        client_of(rdma_address, corrupt) as client,
        pytest.raises(rdmapy.ProtocolError, match="corrupt payload: byte 40 of 64"),
    ):
        client.ping(10)


def test_a_server_of_another_protocol_is_named_as_that(rdma_address):
    def greet(connection):
        connection.recv()
        connection.send(b"hello")

    with (
        client_of(rdma_address, greet) as client,
        pytest.raises(rdmapy.ProtocolError, match=r"not a ping server.* 5 bytes"),
    ):
        client.ping(10)
