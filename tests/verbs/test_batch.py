import itertools

import pytest

from rdmapy import (
    ClosedError,
    CompletionError,
    CompletionStatus,
    Destination,
    QPType,
    QueueFull,
    Read,
    Send,
    SendFlags,
    Write,
)
from tests.support.verbs import SOON, gather, wrong_key


@pytest.mark.needs("immediate_data")
def test_a_batch_runs_in_order_and_sees_new_contents_each_time(rig):
    source, far, echo, inbox = (rig.buffer(4) for _ in range(4))
    requests = [
        Write([source[:1], source[1:]], far.remote),
        Read(echo, far.remote),
        Send(echo, immediate=9, flags=SendFlags.FENCE),
    ]
    batch = rig.a.prepare(iter(requests), context="mine")
    assert (len(batch), batch.done) == (3, True)

    for word in (b"once", b"more"):
        source.view[:] = word
        received = rig.b.post_recv(inbox)
        assert batch.post().wait(timeout=SOON).length == 12
        assert (received.wait(timeout=SOON).data, received.immediate) == (word, 9)
    assert rig.cq.poll() == []


def test_poll_reports_a_batch_once(rig):
    buffer = rig.buffer(8)
    batch = rig.a.prepare([Write(buffer[:4], buffer[4:].remote)] * 64)
    assert rig.cq.poll() == []
    batch.post()
    assert gather(rig.cq, 1) == [batch]
    assert rig.cq.poll() == []


@pytest.mark.needs("receiver_not_ready")
def test_a_batch_in_flight_cannot_be_posted_again(rig):
    batch = rig.a.prepare([Send(rig.buffer(4))]).post()
    with pytest.raises(QueueFull, match="still in flight"):
        batch.post()
    rig.b.post_recv(rig.buffer(4))
    assert batch.wait(timeout=SOON).status == CompletionStatus.SUCCESS


@pytest.mark.needs("receiver_not_ready")
def test_a_batch_without_room_posts_nothing(rig):
    a, b = rig.pair(max_send_wr=4)
    source, target = rig.buffer(b"x"), rig.buffer(1)
    batch = a.prepare([Write(source, target.remote)] * a.capacity.max_send_wr)
    blocker = a.post_send(source)
    with pytest.raises(QueueFull):
        batch.post()
    b.post_recv(rig.buffer(1))
    blocker.wait(timeout=SOON)
    assert target.view == b"\0"

    batch.post().wait(timeout=SOON)
    assert target.view == b"x"


@pytest.mark.needs("remote_errors")
def test_a_failed_batch_names_the_request_at_fault(rig):
    source, target = rig.buffer(b"abc"), rig.buffer(3)
    good = Write(source[:1], target.remote)
    batch = rig.a.prepare([good, good, Write(source, wrong_key(target)), good, good])
    with pytest.raises(CompletionError, match=r"write of 3 bytes .*request 2 of its") as caught:
        batch.post().wait(timeout=SOON)
    assert (caught.value.status, caught.value.index) == (CompletionStatus.REMOTE_ACCESS_ERROR, 2)

    with pytest.raises(CompletionError, match="flushed"):
        batch.post().wait(timeout=SOON)


@pytest.mark.needs("datagrams")
def test_a_batch_keeps_its_address_handle(rig):
    a, b = rig.qp(QPType.UD), rig.qp(QPType.UD)
    to = Destination(rig.pd.create_address_handle(b.endpoint.path), b.number, b.endpoint.qkey)
    batch = rig.keep(a.prepare([Send(rig.buffer(b"hi"), to=to)]))
    del to
    received = b.post_recv(rig.buffer(64))
    batch.post()
    assert received.wait(timeout=SOON).data == b"hi"


def test_a_batch_is_refused_once_one_of_its_buffers_is_closed(rig):
    first, second, target = (rig.buffer(4) for _ in range(3))
    batch = rig.a.prepare([Write(first, target.remote), Write(second, target.remote)])
    second.close()
    with pytest.raises(ClosedError, match="memory region"):
        batch.post()


def test_prepare_checks_every_request(rig):
    buffer = rig.buffer(8)
    good = Write(buffer, buffer.remote)
    for requests, words in [
        ([], "has none"),
        (itertools.repeat(good), "from 1 to 128 requests"),
        ([good, Write(buffer, buffer[:4].remote)], "only 4 bytes"),
        ([Write(buffer, buffer.remote, flags=SendFlags.UNSIGNALED)], "leave out UNSIGNALED"),
    ]:
        with pytest.raises(ValueError, match=words):
            rig.a.prepare(requests)


@pytest.mark.parametrize("way", ["signaled", "unsignaled", "batch"])
def test_a_read_has_its_data_once_the_write_behind_it_has_finished(rig, way):
    """Soft-iWARP completes the write first."""
    far, near, byte = rig.buffer(b"r" * (4 << 20)), rig.buffer(4 << 20), rig.buffer(2)
    if way == "batch":
        last = rig.a.prepare([Read(near, far.remote), Write(byte[:1], byte.remote[1:])]).post()
    else:
        flags = SendFlags.UNSIGNALED if way == "unsignaled" else SendFlags.NONE
        rig.a.post_read(near, far.remote, flags=flags)
        last = rig.a.post_write(byte[:1], byte.remote[1:])
    last.wait(timeout=SOON)
    assert near.view[-1:] == b"r"
