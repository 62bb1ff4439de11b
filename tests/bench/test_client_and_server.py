import concurrent.futures
import queue
import threading

import pytest

import rdmapy
from rdmapy.bench import protocol
from rdmapy.bench.client import Client
from rdmapy.bench.server import BenchServer
from tests.support.resources import no_leaks


@pytest.fixture
def server(rdma_address):
    visits = queue.Queue()
    with no_leaks(), BenchServer(rdma_address, 0, visits.put).start() as server:
        server.visits = visits
        yield server


def connect(server, largest):
    return Client(*server.address, largest=largest, timeout=10)


def test_the_server_refuses_a_wrong_claim_with_the_reason_and_goes_on(server):
    claims = {protocol.pack_request(1 << 40): "size must be from 1", b"hello": "only rdmapy bench"}
    for claim, reason in claims.items():
        with pytest.raises(rdmapy.ConnectionRejected, match=reason):
            rdmapy.connect(*server.address, private_data=claim)
    with connect(server, 64) as client:
        client.verify(64)


def test_clients_share_a_budget_and_give_their_part_back(server):
    server.MOST_BYTES_LENT = 10_000
    with connect(server, 6000), pytest.raises(rdmapy.ConnectionRejected, match="other clients"):
        connect(server, 6000)
    assert {server.visits.get(timeout=10).error is None for _ in range(2)} == {True, False}
    with connect(server, 6000) as client:
        client.verify(6000)


def test_a_client_cannot_reach_the_memory_of_another(server):
    request = protocol.pack_request(64)
    with (
        rdmapy.connect(*server.address, private_data=request) as one,
        rdmapy.connect(*server.address, private_data=request) as other,
        pytest.raises(rdmapy.Disconnected),
    ):
        other.read(bytearray(1), rdmapy.RemoteBuffer.unpack(one.private_data), timeout=10)


def test_a_server_that_stops_ends_a_measurement_at_once(server):
    with connect(server, 64) as client:
        stopper = threading.Timer(0.1, server.close)
        stopper.start()
        with pytest.raises(rdmapy.Disconnected):
            client.throughput("write", 64, 60)
        stopper.join()


def sent_packets(end):
    with open(f"/sys/class/net/{end.interface}/statistics/tx_packets") as counter:
        return int(counter.read())


def test_the_figures_agree_with_the_link(rdma_link):
    with BenchServer(rdma_link.b.address, 0).start() as server, connect(server, 64) as client:
        before = sent_packets(rdma_link.a)
        operations = client.throughput("write", 64, 0.05).operations
        assert operations <= sent_packets(rdma_link.a) - before < 2 * operations
        rdma_link.set(delay=0.02)
        for operation in ("read", "write"):
            assert client.latency(operation, 64, 0.05).microseconds["min"] > 40_000


def test_data_that_comes_back_changed_is_found(rdma_address, monkeypatch):
    memory = bytearray(64)

    def lend():
        request = listener.get_request(timeout=10)
        access = rdmapy.Access.REMOTE_READ | rdmapy.Access.REMOTE_WRITE
        with (
            request.device.create_pd() as pd,
            pd.register(memory, access) as region,
            request.accept(private_data=region.remote.pack(), pd=pd) as connection,
            pytest.raises(rdmapy.Disconnected),
        ):
            connection.recv(timeout=30)

    def damage_before_each_transfer(*arguments):
        memory[7] ^= 1
        return prepare(*arguments)

    with (
        rdmapy.listen(rdma_address, 0) as listener,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        served = pool.submit(lend)
        with connect(listener, 64) as client:
            prepare = client._batch
            monkeypatch.setattr(client, "_batch", damage_before_each_transfer)
            with pytest.raises(rdmapy.ProtocolError, match="changed"):
                client.verify(64)
        served.result()
