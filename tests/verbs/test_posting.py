"""Every operation on connected queue pairs."""

import sys

import pytest

from rdmapy import CompletionStatus, Opcode, QPType, SendFlags, TimedOut
from tests.support.capabilities import needing
from tests.support.verbs import SOON, gather

connected = pytest.mark.parametrize(
    "kind", [QPType.RC, needing("unreliable_connections", QPType.UC)], ids=lambda kind: kind.name
)


def number(data):
    return int.from_bytes(data, sys.byteorder)


@connected
def test_a_send_arrives_in_the_posted_receive(rig, kind):
    a, b = rig.pair(kind)
    message, inbox = bytes(range(256)) * 40, rig.buffer(16384)
    received = b.post_recv(inbox, context="mine")
    sent = a.post_send(rig.buffer(message)).wait(timeout=SOON)

    assert received.wait(timeout=SOON).data == message
    assert (received.opcode, received.length, received.context) == (Opcode.RECEIVE, 10240, "mine")
    assert (received.buffer, received.qp_number) == (inbox, b.number)
    assert (received.immediate, received.invalidated_rkey, received.source_qp) == (None,) * 3
    assert (sent.opcode, sent.status, sent.length) == (Opcode.SEND, CompletionStatus.SUCCESS, 10240)


@pytest.mark.needs("immediate_data")
@connected
def test_immediate_data_arrives_with_a_send_and_with_a_write(rig, kind):
    a, b = rig.pair(kind)
    source, target, inbox = rig.buffer(b"hello"), rig.buffer(8), rig.buffer(8)
    first, second = b.post_recv(inbox), b.post_recv([])
    a.post_send(source, immediate=0x01020304)
    a.post_write(source, target[2:].remote, immediate=0)

    assert (first.wait(timeout=SOON).immediate, first.data) == (0x01020304, b"hello")
    assert (second.wait(timeout=SOON).immediate, second.data) == (0, b"")
    assert target.view == b"\0\0hello\0"


def test_a_write_and_a_read_move_exactly_their_range(rig):
    near, far = rig.buffer(b"abcdefgh"), rig.buffer(b"01234567")
    rig.a.post_write(near[:3], far[1:].remote).wait(timeout=SOON)
    read = rig.a.post_read(near[5:7], far.remote[3:]).wait(timeout=SOON)

    assert (far.view, near.view, read.data) == (b"0abc4567", b"abcdec4h", b"c4")


@pytest.mark.needs("scattered_reads")
def test_lists_gather_and_scatter(rig):
    source, parts, far = rig.buffer(b"abcdefgh"), rig.buffer(12), rig.buffer(6)
    received = rig.b.post_recv([parts[8:10], parts[:0], parts[:6]])
    rig.a.post_send((source[6:], source[3:3], source[:3]))
    assert received.wait(timeout=SOON).data == b"ghabc"
    assert parts.view == b"abc\0\0\0\0\0gh\0\0"

    rig.a.post_write([source[4:], source[:2]], far.remote)
    read = rig.a.post_read([parts[6:8], parts[:4]], far.remote).wait(timeout=SOON)
    assert far.view == read.data == b"efghab"


def test_a_message_may_be_empty(rig):
    buffer = rig.buffer(8)
    received = [rig.b.post_recv(buffer), rig.b.post_recv([])]
    rig.a.post_send([])
    rig.a.post_send(buffer[:0])
    rig.a.post_write([], buffer.remote).wait(timeout=SOON)

    assert [work.wait(timeout=SOON).data for work in received] == [b"", b""]


@pytest.mark.needs("atomics")
def test_fetch_add_returns_the_old_value_and_wraps(rig):
    old, counter = rig.buffer(8), rig.buffer(8)
    seen = [
        number(rig.a.post_fetch_add(old, counter.remote, add).wait(timeout=SOON).data)
        for add in (5, 1 << 40, -6, -(1 << 40))
    ]
    assert seen == [0, 5, (1 << 40) + 5, (1 << 40) - 1]
    assert number(counter.view) == (1 << 64) - 1


@pytest.mark.needs("atomics")
def test_compare_swap_stores_only_on_a_match(rig):
    old, word = rig.buffer(8), rig.buffer((7).to_bytes(8, sys.byteorder))
    miss = rig.a.post_compare_swap(old, word.remote, 8, 1).wait(timeout=SOON)
    assert (number(miss.data), number(word.view)) == (7, 7)
    hit = rig.a.post_compare_swap(old, word.remote, 7, 1 << 63).wait(timeout=SOON)
    assert (number(hit.data), number(word.view)) == (7, 1 << 63)


@pytest.mark.needs("receiver_not_ready")
def test_inline_data_is_copied_at_the_post(rig):
    a, b = rig.pair(max_inline_data=64)
    source = rig.buffer(b"first")
    a.post_send([source[:2], source[2:]], flags=SendFlags.INLINE)  # held up: no receive yet
    source.view[:] = b"later"

    assert b.post_recv(rig.buffer(8)).wait(timeout=SOON).data == b"first"


def test_unsignaled_work_finishes_with_the_next_signaled_and_is_not_reported(rig):
    source, target = rig.buffer(b"xy"), rig.buffer(2)
    silent = rig.a.post_write(source[:1], target.remote, flags=SendFlags.UNSIGNALED)
    with pytest.raises(ValueError, match="unsignaled, so it cannot be waited for"):
        silent.wait()
    loud = rig.a.post_write(source[1:], target[1:].remote)

    assert gather(rig.cq, 1) == [loud]
    assert silent.wait(timeout=0).status == CompletionStatus.SUCCESS
    assert target.view == b"xy"


def test_a_queue_full_of_unsignaled_work_still_drains(rig):
    a, _ = rig.pair(max_send_wr=4)
    buffer = rig.buffer(8)
    for _ in range(3):
        posted = [
            a.post_write(buffer[:4], buffer[4:].remote, flags=SendFlags.UNSIGNALED)
            for _ in range(a.capacity.max_send_wr)
        ]
        assert posted[0].wait(timeout=SOON).done
    assert rig.cq.poll() == []


def test_a_fenced_send_carries_what_the_read_before_it_brought(rig):
    far, relay = rig.buffer(b"z" * 65536), rig.buffer(65536)
    received = rig.b.post_recv(rig.buffer(8))
    rig.a.post_read(relay, far.remote)
    rig.a.post_send(relay[-8:], flags=SendFlags.FENCE | SendFlags.SOLICITED)

    assert received.wait(timeout=SOON).data == b"z" * 8


def test_poll_reports_in_order_what_no_wait_has_claimed(rig):
    buffer = rig.buffer(8)
    posted = [rig.a.post_write(buffer[:4], buffer[4:].remote, context=n) for n in range(40)]
    posted[-1].wait(timeout=SOON)
    posted[3].wait()

    assert [work.context for work in rig.cq.poll()] == [n for n in range(39) if n != 3]
    assert rig.cq.poll() == []


def test_work_outlives_a_timeout(rig):
    waited, polled = rig.b.post_recv(rig.buffer(8)), rig.b.post_recv(rig.buffer(8))
    for work in (waited, polled):
        with pytest.raises(TimeoutError, match=r"receive of 8 bytes on RC .* Nothing has arrived"):
            work.wait(timeout=0.01)
    with pytest.raises(TimedOut, match="with 2 in flight"):
        rig.cq.wait(timeout=0)
    assert (waited.status, waited.done) == (None, False)
    with pytest.raises(ValueError, match="has no data"):
        _ = waited.data

    for _ in range(2):
        rig.a.post_send(rig.buffer(b"late")).wait(timeout=SOON)
    assert waited.wait(timeout=SOON).data == b"late"
    assert gather(rig.cq, 1) == [polled]


def test_receives_can_finish_in_a_queue_of_their_own(rig):
    arrivals = rig.keep(rig.device.create_cq(4))
    a, b = rig.pair(recv_cq=arrivals)
    received, sent = b.post_recv(rig.buffer(8)), a.post_send(rig.buffer(b"x"))

    assert (gather(rig.cq, 1), gather(arrivals, 1)) == ([sent], [received])
