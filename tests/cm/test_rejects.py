import os
import resource
import subprocess
import time
from pathlib import Path

import pytest

import rdmapy
from rdmapy import RejectReason
from tests.support.c_peers import compile_c
from tests.support.connections import WAIT, Child, in_thread, reason, unused_port
from tests.support.processes import NOBODY, background, wait_until
from tests.support.resources import no_leaks, resource_counts

pytestmark = pytest.mark.device
PEER = compile_c(Path(__file__).with_name("peer.c"))


@pytest.fixture
def listener(rdma_address):
    with no_leaks(), rdmapy.listen(rdma_address, 0) as listener:
        yield listener


def peer(mode, address, *argument):
    return [PEER, mode, *map(str, (*address, *argument))]


def rejection_of(*address, **options):
    with pytest.raises(rdmapy.ConnectionRejected) as caught:
        rdmapy.connect(*address, **options)
    return caught.value


@pytest.mark.needs("infiniband_cm")
def test_no_listener_is_reason_8(rdma_address):
    port = unused_port(rdma_address)
    error = rejection_of(rdma_address, port)
    assert isinstance(error, ConnectionRefusedError)
    assert (error.reason, error.status) == (RejectReason.INVALID_SERVICE_ID, 8)
    assert error.peer == (rdma_address, port)
    assert error.retryable
    assert "nothing listens" in str(error)


@pytest.mark.needs("infiniband_cm")
@pytest.mark.parametrize(("mode", "number"), [("refuse", 28), ("refuse-ece", 35)])
def test_a_c_servers_reject_brings_its_reason_and_data(rdma_address, mode, number):
    address = rdma_address, unused_port(rdma_address)
    with background(peer(mode, address, "busy")) as server:
        assert server.stdout.readline() == "listening\n"
        error = rejection_of(*address)
    assert error.reason is RejectReason(number)
    assert error.private_data == b"busy".ljust(148, b"\0")
    assert not error.retryable


def test_a_protocol_decodes_its_own_reject_data(listener):
    class Busy(rdmapy.ConnectionRejected):
        @classmethod
        def decode(cls, rejection):
            error = super().decode(rejection)
            error.retry_after = rejection.private_data[0]
            return error

    with in_thread(lambda: listener.get_request(timeout=WAIT).reject(b"\x07")):
        error = rejection_of(*listener.address, rejected_as=Busy)
    assert (type(error), error.retry_after, error.reason) == (Busy, 7, reason(28))


@pytest.mark.needs("infiniband_cm")
def test_a_c_client_gets_our_reject_data(listener):
    with background(peer("call", listener.address)) as client:
        request = listener.get_request(timeout=WAIT)
        with pytest.raises(ValueError, match="at most 148"):
            request.reject(bytes(149))
        with pytest.raises(ValueError, match="at most 196"):
            request.accept(private_data=bytes(197))
        request.reject(b"go away")
        assert client.stdout.readline() == "RDMA_CM_EVENT_REJECTED 28 go away\n"
    with pytest.raises(rdmapy.ClosedError, match="answered already"):
        request.accept()


@pytest.mark.concurrency
def test_a_dropped_request_is_rejected(listener):
    with in_thread(rejection_of, *listener.address) as connecting:
        listener.get_request(timeout=WAIT)
        assert connecting.result(WAIT).reason == reason(RejectReason.CONSUMER_DEFINED)


def test_closing_a_listener_rejects_those_who_wait(listener):
    with in_thread(rejection_of, *listener.address) as connecting:
        wait_until(lambda: listener._backlog.requests)
        listener.close()
        assert connecting.result(WAIT).reason == reason(RejectReason.CONSUMER_DEFINED)


def test_a_request_beyond_the_backlog_is_rejected(rdma_address):
    with (
        rdmapy.listen(rdma_address, 0, backlog=1) as listener,
        in_thread(rejection_of, *listener.address) as first,
    ):
        wait_until(lambda: listener._backlog.requests)
        assert rejection_of(*listener.address).reason == reason(RejectReason.CONSUMER_DEFINED)
        assert not first.done()
        listener.close()


@pytest.mark.needs("infiniband_cm")
def test_a_server_hears_that_its_reply_was_rejected(listener):
    with (
        background(peer("refuse-reply", listener.address, "not you")),
        pytest.raises(rdmapy.ConnectionRejected, match="not you") as caught,
    ):
        listener.accept(timeout=WAIT)
    assert caught.value.reason == RejectReason.CONSUMER_DEFINED


@pytest.mark.needs("infiniband_cm")
def test_a_server_hears_that_a_client_gave_up(listener):
    with background(peer("give-up", listener.address), stdin=subprocess.PIPE) as client:
        request = listener.get_request(timeout=WAIT)
        client.stdin.close()
        client.wait(WAIT)
    with pytest.raises(rdmapy.ConnectionRejected, match="gave up") as caught:
        request.accept(timeout=WAIT)
    assert caught.value.reason == RejectReason.TIMEOUT


@pytest.mark.needs("infiniband_cm")
def test_a_server_hears_of_a_client_that_gives_up_just_before_the_reply(listener, monkeypatch):
    make_ready = rdmapy.CMId._make_qp_ready

    def make_ready_and_dawdle(cm_id, accepted):
        make_ready(cm_id, accepted)
        client.stdin.close()
        wait_until(cm_id._core.client_gave_up)

    monkeypatch.setattr(rdmapy.CMId, "_make_qp_ready", make_ready_and_dawdle)
    with background(peer("give-up", listener.address), stdin=subprocess.PIPE) as client:
        request = listener.get_request(timeout=WAIT)
        with pytest.raises(rdmapy.ConnectionRejected, match="gave up"):
            request.accept(timeout=WAIT)


@pytest.mark.needs("infiniband_cm")
def test_accept_gets_past_clients_that_left_or_never_confirm(listener):
    with pytest.raises(TimeoutError, match="did not answer"):
        rdmapy.connect(*listener.address, timeout=1)
    with background(peer("stall", listener.address)):
        wait_until(lambda: len(listener._backlog.requests) == 2)
        with (
            in_thread(rdmapy.connect, *listener.address, private_data=b"real") as connecting,
            listener.accept(timeout=WAIT) as connection,
            connecting.result(),
        ):
            assert connection.private_data.startswith(b"real")
        listener.close()


def test_a_timeout_during_the_handshake_loses_no_client(listener):
    def poll():
        try:
            return listener.accept(timeout=0)
        except TimeoutError:
            return None

    with (
        in_thread(rdmapy.connect, *listener.address) as connecting,
        wait_until(poll) as server,
        connecting.result() as client,
    ):
        assert server.peer == client.address


@pytest.mark.needs("infiniband_cm")
def test_connect_waits_for_a_listener_when_asked(rdma_address):
    port = unused_port(rdma_address)
    assert rejection_of(rdma_address, port, wait_for_listener=True, timeout=1).reason == 8
    with in_thread(rdmapy.connect, rdma_address, port, wait_for_listener=True) as connecting:
        time.sleep(0.3)
        with (
            rdmapy.listen(rdma_address, port) as listener,
            listener.accept(timeout=WAIT),
            connecting.result() as client,
        ):
            assert client.connected


@pytest.mark.needs("infiniband_cm")
@pytest.mark.lab_only
def test_connect_tries_again_after_a_stale_connection(listener, caplog):
    with rdmapy.CMChannel() as channel:
        cm_id = channel.create_id()
        cm_id.bind(listener.address[0])
        with cm_id.device as device:
            qp = device.create_pd().create_qp(rdmapy.QPType.RC, device.create_cq(1))
            # Soft-RoCE counts upwards: the squatter's server end takes a number, and we the next.
            ours = qp.number + 2
    caplog.set_level("DEBUG", "rdmapy.cm")
    with (
        background(peer("squat", listener.address, ours)),
        listener.accept(timeout=WAIT),
        in_thread(listener.accept, timeout=WAIT) as accepting,
        rdmapy.connect(*listener.address) as client,
        accepting.result(),
    ):
        assert client.connected
    assert "rejected, status 10" in caplog.text


@pytest.mark.needs("infiniband_cm")
@pytest.mark.lab_only
def test_a_server_without_memory_for_buffers_rejects_and_leaks_nothing(rdma_address):
    address = rdma_address, unused_port(rdma_address)

    def serve():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
        os.setuid(NOBODY)
        with rdmapy.listen(*address) as listener:
            with pytest.raises(rdmapy.RegistrationError, match="65536"):
                listener.accept(recv_size=65536, timeout=WAIT)
            with listener.accept(timeout=WAIT) as connection:
                connection.send(connection.recv(timeout=WAIT))

    with Child(serve) as server:
        before = resource_counts()
        assert rejection_of(*address, wait_for_listener=True).reason == 28
        wait_until(lambda: all(resource_counts()[k] <= before[k] for k in ("qp", "cq", "mr")))
        with rdmapy.connect(*address) as client:
            client.send(b"the next client is served")
            assert client.recv(timeout=WAIT) == b"the next client is served"
        assert server.wait() == 0
