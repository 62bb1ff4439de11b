"""Posts that never reach the device."""

import pytest

from rdmapy import Access, QPType, QueueFull, SendFlags
from tests.support.verbs import SOON, connect, gather


@pytest.mark.needs("receiver_not_ready")
def test_a_full_send_queue_refuses_and_then_recovers(rig):
    a, b = connect(rig.qp(max_send_wr=3), rig.qp())
    for number in range(3):
        a.post_send([], immediate=number)
    with pytest.raises(QueueFull, match="holds 3 requests, and 3 are in flight"):
        a.post_send([], immediate=99)

    received = [b.post_recv([]) for _ in range(4)]
    gather(rig.cq, 6)
    a.post_send([], immediate=3)
    assert [work.wait(timeout=SOON).immediate for work in received] == [0, 1, 2, 3]


def test_a_completion_queue_takes_all_that_it_admitted_and_no_more(rig):
    cq = rig.keep(rig.device.create_cq(4))
    a, b = rig.pair(cq=cq)
    for _ in range(3):
        posted = [b.post_recv([]), b.post_recv([]), a.post_send([]), a.post_send([])]
        for post in (a.post_send, b.post_recv):
            with pytest.raises(QueueFull, match="all 4 entries of the completion queue"):
                post([])
        assert set(gather(cq, 4)) == set(posted)
        assert not any(work.status for work in posted)


def test_work_that_nobody_reads_is_refused_before_it_eats_all_memory(rig):
    qp = rig.qp(cq=(cq := rig.keep(rig.device.create_cq(1024))), max_recv_wr=1)
    qp._core.fail("so that each post finishes at once")
    post, buffer = qp.post_recv, rig.buffer(1)
    backlog = cq._tracker.unclaimed
    backlog.update(dict.fromkeys(range((1 << 16) - 1)))  # posting that many is slow in the lab
    assert post(buffer).done
    with pytest.raises(QueueFull, match="65536 finished requests wait to be read"):
        post(buffer)
    assert len(cq.poll()) == 1 << 16
    assert post(buffer).done


@pytest.mark.needs("unreliable_connections")
def test_a_bad_request_is_refused_and_leaves_the_queue_pair_working(rig):
    a, _ = rig.pair(max_send_sge=2, max_recv_sge=1)
    unreliable, _ = rig.pair(QPType.UC)
    buffer = rig.buffer(4096)
    word, remote = buffer[:8], buffer.remote
    constant = rig.keep(rig.pd.register(bytes(8), Access.REMOTE_READ))
    foreign = rig.keep(rig.keep(rig.device.create_pd()).allocate(8))
    bare = rig.keep(rig.pd.register_address(buffer.address, 8))
    inline = SendFlags.INLINE
    for post, words in [
        (lambda: a.post_write(buffer, remote[:100]), "write of 4096 bytes .* only 100 bytes"),
        (lambda: a.post_read([word, word], remote[:15]), "only 15 bytes"),
        (lambda: a.post_fetch_add(word, remote[:4], 1), "only 4 bytes"),
        (lambda: a.post_read(constant, remote), "read-only"),
        (lambda: a.post_recv(constant), "read-only"),
        (lambda: a.post_fetch_add(constant, remote, 1), "read-only"),
        (lambda: a.post_send(foreign), "another protection domain"),
        (lambda: a.post_send([word] * 3), "more buffers than the 2 .*max_send_sge"),
        (lambda: a.post_send([word] * 300), "more buffers than the 2"),
        (lambda: a.post_recv([word] * 2), "more buffers than the 1 .*max_recv_sge"),
        (lambda: a.post_send(buffer, flags=inline), "can be sent inline"),
        (lambda: a.post_send(bare, flags=inline), "cannot be sent inline"),
        (lambda: a.post_read(word, remote, flags=inline), "only a send or a write"),
        (lambda: a.post_send(word, immediate=1, invalidate=1), "not both"),
        (lambda: a.post_fetch_add(buffer[:4], remote, 1), "local buffer of 8 bytes"),
        (lambda: a.post_compare_swap(word, remote[4:], 0, 1), "aligned to 8 bytes"),
        (lambda: unreliable.post_read(word, remote), "does not have that operation"),
        (lambda: rig.qp().post_send(word), "Connect it first"),
    ]:
        with pytest.raises(ValueError, match=words):
            post()
    assert rig.cq.poll() == []
    a.post_write(constant, remote).wait(timeout=SOON)
