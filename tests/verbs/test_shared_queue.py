import pytest

from rdmapy import ClosedError, DeviceEvent, DeviceEventType, QPType, QueueFull
from tests.support.verbs import SOON, connect


@pytest.fixture
def srq(rig):
    return rig.keep(rig.pd.create_srq(rig.cq, max_recv_wr=4, max_recv_sge=2))


def test_queue_pairs_draw_on_one_queue_and_the_work_says_which(rig, srq):
    pairs = [connect(rig.qp(), rig.qp(srq=srq)) for _ in range(2)]
    for sender, receiver in reversed(pairs):
        inbox = rig.buffer(8)
        received = srq.post_recv([inbox[4:6], inbox[:4]])
        assert received.qp_number is None
        sender.post_send(rig.buffer(b"hello"))
        assert received.wait(timeout=SOON).data == b"hello"
        assert received.qp_number == receiver.number


@pytest.mark.needs("datagrams")
def test_a_shared_receive_leaves_out_the_header_of_a_datagram_only(rig, srq):
    sender, receiver = rig.qp(QPType.UD), rig.qp(QPType.UD, srq=srq)
    reliable, _ = connect(rig.qp(), rig.qp(srq=srq))
    datagram, message = srq.post_recv(rig.buffer(64)), srq.post_recv(rig.buffer(64))
    sender.post_send(rig.buffer(b"UD"), to=rig.destination(receiver))
    assert (datagram.wait(timeout=SOON).data, datagram.source_qp) == (b"UD", sender.number)
    reliable.post_send(rig.buffer(b"RC"))
    assert (message.wait(timeout=SOON).data, message.source_qp) == (b"RC", None)


def test_running_low_raises_a_device_event(rig, srq):
    sender, _ = connect(rig.qp(), rig.qp(srq=srq))
    for _ in range(3):
        srq.post_recv([])
    srq.notify_below(2)
    for _ in range(2):
        sender.post_send([]).wait(timeout=SOON)

    assert rig.device.get_event(timeout=SOON) == DeviceEvent(DeviceEventType.SRQ_LIMIT_REACHED)


def test_its_receives_outlive_a_queue_pair_and_are_flushed_with_the_queue(rig, srq):
    first, second = srq.post_recv(rig.buffer(8)), srq.post_recv(rig.buffer(8))
    rig.qp(srq=srq).close()
    sender, receiver = connect(rig.qp(), rig.qp(srq=srq))
    sender.post_send(rig.buffer(b"x"))
    assert first.wait(timeout=SOON).data == b"x"

    srq.close()
    assert receiver.closed
    with pytest.raises(ClosedError, match="flushed"):
        second.wait(timeout=SOON)


def test_misuse_of_a_shared_queue_is_refused(rig, srq):
    with pytest.raises(ValueError, match="from a shared queue"):
        rig.qp(srq=srq).post_recv([])
    with pytest.raises(ValueError, match="leave out recv_cq"):
        rig.qp(srq=srq, recv_cq=rig.keep(rig.device.create_cq(1)))
    with pytest.raises(ValueError, match="another protection domain"):
        rig.keep(rig.device.create_pd()).create_qp(QPType.RC, rig.cq, srq=srq)
    for _ in range(4):
        srq.post_recv([])
    with pytest.raises(QueueFull, match="max_recv_wr"):
        srq.post_recv([])
