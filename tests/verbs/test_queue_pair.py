"""Creating, connecting, modifying and querying."""

import dataclasses
import errno
import os

import pytest

from rdmapy import (
    Access,
    AddressError,
    CompletionError,
    DeviceEvent,
    DeviceEventType,
    Endpoint,
    Path,
    QPState,
    QPType,
    TransitionError,
    open_device,
)
from tests.support.processes import NOBODY
from tests.support.verbs import SOON, Rig, connect, in_child, wrong_key


def refusal_of(qp, **attributes):
    with pytest.raises(TransitionError) as caught:
        qp.modify(**attributes)
    return caught.value


def towards(peer):
    return {
        "state": QPState.RTR,
        "path": peer.path,
        "path_mtu": 512,
        "dest_qp_number": peer.qp_number,
        "rq_psn": peer.psn,
        "max_dest_rd_atomic": 2,
        "min_rnr_timer": 5,
    }


def assert_connected(rig, a, b):
    received = b.post_recv(rig.buffer(2000))
    a.post_send(rig.buffer(b"x" * 2000)).wait(timeout=SOON)
    assert received.wait(timeout=SOON).length == 2000


@pytest.mark.needs("manual_connection")
def test_connect_takes_the_smaller_mtu_and_read_depth(rig):
    a, b = rig.qp(), rig.qp()
    assert a.state == QPState.INIT
    peer = dataclasses.replace(Endpoint.unpack(b.endpoint.pack()), mtu=256, read_depth=6)
    a.connect(peer, ack_timeout=17, retry_count=3, rnr_retry=2)

    now = a.query()
    assert (now.state, now.path_mtu, now.max_rd_atomic) == (QPState.RTS, 256, 4)
    assert (now.dest_qp_number, now.rq_psn) == (b.number, peer.psn)
    assert (now.ack_timeout, now.retry_count, now.rnr_retry) == (17, 3, 2)


@pytest.mark.needs("manual_connection")
def test_raw_modify_connects_and_query_reads_it_back(rig):
    a, b = rig.qp(), rig.qp()
    a.modify(**towards(b.endpoint))
    a.modify(
        state=QPState.RTS, sq_psn=1234, ack_timeout=18, retry_count=6, rnr_retry=7, max_rd_atomic=1
    )
    a.modify(min_rnr_timer=9)
    b.connect(dataclasses.replace(a.endpoint, mtu=512))

    now = a.query()
    assert (now.path_mtu, now.max_dest_rd_atomic, now.min_rnr_timer) == (512, 2, 9)
    assert now.path.gid == b.endpoint.gid
    assert_connected(rig, a, b)


@pytest.mark.needs("manual_connection")
def test_a_failed_queue_pair_can_be_reset_and_used_again(rig):
    buffer = rig.buffer(8)
    with pytest.raises(CompletionError):
        rig.a.post_write(buffer, wrong_key(buffer)).wait(timeout=SOON)
    assert rig.a.state == QPState.ERROR
    for qp in (rig.a, rig.b):
        port = qp.query().port
        qp.modify(state=QPState.RESET)
        with pytest.raises(ValueError, match="not ready"):
            qp.post_recv(buffer)
        qp.modify(state=QPState.INIT, port=port, pkey_index=0, access=Access.NONE)
    connect(rig.a, rig.b)

    # An adapter reports the failure by an event too, which may be read as late as this.
    rig.b._core._on_event(DeviceEvent(DeviceEventType.QP_ACCESS_ERROR, None, rig.b.number))
    assert_connected(rig, rig.a, rig.b)


def test_buffers_and_inline_size_are_cut_to_the_device(rig):
    limit = rig.device.limits.max_sge
    capacity = rig.qp(max_send_wr=4, max_recv_sge=10_000, max_inline_data=1 << 20).capacity
    assert capacity.max_recv_sge == limit
    assert 0 < capacity.max_inline_data < 1 << 20
    with pytest.raises(ValueError, match=f"max_send_wr .*the limit of {rig.device.name}"):
        rig.qp(max_send_wr=rig.device.limits.max_qp_wr + 1)


@pytest.mark.needs("manual_connection")
def test_a_refused_transition_names_what_is_missing_and_what_is_illegal(rig):
    qp = rig.qp()
    attributes = towards(rig.qp().endpoint)
    del attributes["rq_psn"], attributes["min_rnr_timer"]
    error = refusal_of(qp, **attributes, sq_psn=1)

    assert (error.missing, error.illegal) == (("rq_psn", "min_rnr_timer"), ("sq_psn",))
    assert (error.from_state, error.to_state) == (QPState.INIT, QPState.RTR)
    assert error.errno == errno.EINVAL
    assert str(error) == (
        f"cannot move RC queue pair {qp.number} from INIT to RTR: Invalid argument (EINVAL). "
        "Missing: rq_psn, min_rnr_timer. Not allowed here: sq_psn."
    )
    assert "no such transition" in str(refusal_of(qp, state=QPState.RTS))
    assert qp.state == QPState.INIT


@pytest.mark.needs("manual_connection")
@pytest.mark.lab_only
def test_a_refused_transition_names_the_value_or_the_gid_at_fault(rig):
    qp = rig.qp()
    good = towards(rig.qp().endpoint)
    ipv6 = next(gid.index for gid in rig.device.port().gids if str(gid) == "2001:db8::1")
    for change, words in [
        ({"path": Path(gid="192.0.2.1", source_gid_index=99)}, "GID index 99 of port 1 is empty"),
        ({"path": Path(gid="192.0.2.1", source_gid_index=ipv6)}, "of different IP versions"),
        ({"path": Path(gid="2001:db8:ffff::9")}, "GID 2001:db8:ffff::9 may not be reachable"),
    ]:
        assert words in str(refusal_of(qp, **{**good, **change}))
    qp.modify(**good)
    sending = {"sq_psn": 0, "ack_timeout": 14, "retry_count": 7, "rnr_retry": 7}
    error = refusal_of(qp, state=QPState.RTS, max_rd_atomic=255, **sending)
    assert "max_rd_atomic is 255, but the device's limit is 128" in str(error)
    with pytest.raises(AddressError, match=r"no GID ::ffff:203.0.113.9; .*::ffff:192.0.2.1"):
        rig.qp(source="203.0.113.9")


@pytest.mark.needs("datagrams")
@pytest.mark.lab_only
def test_a_controlled_qkey_names_the_capability_that_it_needs(rdma_device):
    def as_nobody(name):
        rig = Rig(open_device(name))
        os.setuid(NOBODY)
        with pytest.raises(TransitionError, match=r"0x80010000 .* needs CAP_NET_RAW"):
            rig.qp(QPType.UD, qkey=0x80010000)

    in_child(as_nobody, rdma_device.name)


@pytest.mark.needs("manual_connection")
def test_connect_refuses_a_peer_of_another_type(rig):
    with pytest.raises(ValueError, match="RC queue pair cannot connect to UC"):
        rig.qp().connect(rig.qp(QPType.UC).endpoint)
