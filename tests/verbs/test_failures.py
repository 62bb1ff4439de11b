"""What a failed completion says."""

import dataclasses
import pickle
import time

import pytest

from rdmapy import Access, CompletionError, QPState, SendFlags
from rdmapy import CompletionStatus as Status
from rdmapy._base.core import core_of
from tests.support.processes import wait_until
from tests.support.verbs import SOON, connect, gather, wrong_key


def failure_of(work):
    with pytest.raises(CompletionError) as caught:
        work.wait(timeout=SOON)
    assert (caught.value.work, caught.value.status) == (work, work.status)
    return caught.value


@pytest.mark.needs("remote_errors")
def test_a_failure_names_its_status_its_request_and_the_likely_cause(rig):
    buffer = rig.buffer(64, Access.REMOTE_READ)
    error = failure_of(rig.a.post_write(buffer, buffer.remote))

    assert str(error) == (
        f"the write of 64 bytes at {buffer.address:#x} with rkey {buffer.rkey:#x} on RC queue pair "
        f"{rig.a.number} failed: status 10 (remote access error)"
        + (f", vendor error {error.vendor_error:#x}" if error.vendor_error else "")
        + ".\nThe rkey is wrong or revoked, the range lies outside the peer's region, or that "
        "region was not registered for this access."
    )
    assert pickle.loads(pickle.dumps(error)).status == Status.REMOTE_ACCESS_ERROR


@pytest.mark.needs("remote_errors")
def test_a_flush_leads_with_the_error_that_caused_it(rig):
    a, _ = rig.pair(recv_cq=rig.keep(rig.device.create_cq(4)))
    buffer = rig.buffer(8)
    receive = a.post_recv(buffer)
    bad = a.post_write(buffer, wrong_key(buffer), flags=SendFlags.UNSIGNALED)
    behind = a.post_write(buffer, buffer.remote)

    for work in (receive, behind, a.post_send(buffer), a.post_recv(buffer)):
        error = failure_of(work)
        assert (error.status, error.first_error.status) == (5, Status.REMOTE_ACCESS_ERROR)
        assert str(error).index("remote access error") < str(error).index("was flushed")
    assert rig.cq.poll() == [bad]


@pytest.mark.needs("remote_errors")
def test_a_receive_that_was_posted_before_the_failure_was_noticed_is_flushed(rig):
    buffer = rig.buffer(8)
    rig.a.post_write(buffer, wrong_key(buffer))
    wait_until(lambda: rig.a.state == QPState.ERROR)
    assert failure_of(rig.a.post_recv(buffer)).status == Status.FLUSHED


@pytest.mark.needs("remote_errors")
def test_poll_reports_the_real_error_ahead_of_the_flushes(rig):
    buffer = rig.buffer(8)
    rig.a.post_write(buffer, buffer.remote)
    rig.a.post_read(buffer, wrong_key(buffer))
    rig.a.post_write(buffer, buffer.remote, flags=SendFlags.UNSIGNALED)
    rig.a.post_write(buffer, buffer.remote)

    assert [work.status for work in gather(rig.cq, 4)] == [0, Status.REMOTE_ACCESS_ERROR, 5, 5]


@pytest.mark.needs("remote_errors")
def test_the_real_error_comes_first_even_if_the_failure_was_known_before_it(rig):
    buffer = rig.buffer(8)
    rig.a.post_write(buffer, wrong_key(buffer))
    wait_until(lambda: rig.a.state == QPState.ERROR)
    rig.a.modify(state=QPState.ERROR)
    rig.a.post_send([])

    assert [work.status for work in gather(rig.cq, 2)] == [Status.REMOTE_ACCESS_ERROR, 5]


@pytest.mark.needs("remote_errors")
def test_an_oversize_message_is_explained_at_both_ends(rig):
    inbox = rig.buffer(64)
    received, sent = rig.b.post_recv(inbox[:8]), rig.a.post_send(rig.buffer(b"x" * 64))

    assert "longer than" in str(failure_of(received))
    assert "receive buffer" in str(failure_of(sent))
    assert inbox.view[8:] == bytes(56)


@pytest.mark.needs("manual_connection")
def test_a_peer_without_a_receive_is_named_when_retries_are_limited(rig):
    a, _ = connect(rig.qp(), rig.qp(), rnr_retry=1)
    error = failure_of(a.post_send([]))
    assert error.status == Status.RNR_RETRIES_EXCEEDED
    assert "no receive posted" in str(error)


@pytest.mark.needs("manual_connection")
def test_a_silent_peer_is_found_by_default_and_named(rig):
    a, never_connected = rig.qp(), rig.qp()
    a.connect(never_connected.endpoint)
    error = failure_of(a.post_send([]))
    assert error.status == Status.RETRIES_EXCEEDED
    assert "did not answer" in str(error)


@pytest.mark.needs("receiver_not_ready")
@pytest.mark.parametrize(
    ("state", "words"), [(QPState.ERROR, "moved to the error state"), (QPState.RESET, "was reset")]
)
def test_a_flush_says_that_the_program_asked_for_it(rig, state, words):
    posted = [rig.a.post_recv([]), rig.a.post_send([])]
    rig.a.modify(state=state)
    for work in posted:
        error = failure_of(work)
        assert (error.status, error.first_error) == (Status.FLUSHED, None)
        assert words in str(error)


@pytest.mark.needs("manual_connection")
def test_a_read_is_refused_if_the_peer_serves_none(rig):
    a, b = rig.qp(), rig.qp()
    a.connect(dataclasses.replace(b.endpoint, read_depth=0))
    buffer = rig.buffer(8)
    with pytest.raises(ValueError, match="read depth"):
        a.post_read(buffer, buffer.remote)


@pytest.mark.needs("iwarp")
@pytest.mark.parametrize("way", ["modify", "disconnect"])
def test_work_that_was_posted_just_after_the_peer_left_is_flushed(rig, way):
    """Soft-iWARP keeps it, since it flushes a queue pair only once."""
    buffer = rig.buffer(8)
    rig.b.close()
    time.sleep(0.1)  # nothing tells of the driver's flush without telling rdmapy too
    late = [rig.a.post_read(buffer, buffer.remote), rig.a.post_recv(buffer)]
    if way == "modify":
        rig.a.modify(state=QPState.ERROR)
    else:
        core_of(rig.a).fail("the peer disconnected")
    assert [failure_of(work).status for work in late] == [Status.FLUSHED] * 2
