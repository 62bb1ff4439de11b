"""UD queue pairs, address handles and multicast."""

import dataclasses

import pytest

from rdmapy import (
    AddressError,
    Destination,
    Path,
    QPType,
    SendFlags,
)
from tests.support.resources import no_leaks
from tests.support.verbs import SOON

pytestmark = pytest.mark.needs("datagrams")

ALL_NODES = "ff02::1"  # every interface is in this group, so Soft-RoCE needs no join


@pytest.fixture
def qps(rig):
    return rig.qp(QPType.UD), rig.qp(QPType.UD)


def test_a_datagram_can_be_answered_from_its_completion_alone(rig, qps):
    a, b = qps
    request, reply = b.post_recv(rig.buffer(64)), a.post_recv(rig.buffer(64))
    a.post_send(rig.buffer(b"ping"), to=rig.destination(b), immediate=3)
    request.wait(timeout=SOON)
    assert (request.data, request.length, request.immediate) == (b"ping", 44, 3)
    assert request.source_qp == a.number

    with rig.pd.create_address_handle(b.reply_path(request)) as handle:
        b.post_send(rig.buffer(b"pong"), to=Destination(handle, request.source_qp, a.endpoint.qkey))
    assert reply.wait(timeout=SOON).data == b"pong"


@pytest.mark.lab_only
def test_a_datagram_travels_over_ipv6_with_its_header_scattered_apart(rig):
    a, b = (rig.qp(QPType.UD, source="2001:db8::1", max_inline_data=8) for _ in range(2))
    header, body = rig.buffer(40), rig.buffer(3)
    received = b.post_recv([header, body])
    a.post_send(rig.buffer(b"six"), to=rig.destination(b), flags=SendFlags.INLINE)

    assert received.wait(timeout=SOON).data == body.view == b"six"
    assert str(b.reply_path(received).gid) == "2001:db8::1"


def test_a_datagram_with_the_wrong_qkey_is_dropped(rig):
    a, b = rig.qp(QPType.UD), rig.qp(QPType.UD, qkey=77)
    right = rig.destination(b)
    received = b.post_recv(rig.buffer(64))
    a.post_send(rig.buffer(b"wrong"), to=dataclasses.replace(right, qkey=78))
    a.post_send(rig.buffer(b"right"), to=right)

    assert received.wait(timeout=SOON).data == b"right"


def test_posts_that_do_not_fit_a_datagram_are_refused(rig, qps):
    a, b = qps
    to, mtu = rig.destination(b), b.endpoint.mtu
    buffer = rig.buffer(mtu + 1)
    stranger = rig.keep(rig.keep(rig.device.create_pd()).create_qp(QPType.UD, rig.cq))
    for post, words in [
        (lambda: a.post_send(buffer[:1]), "needs a destination"),
        (lambda: a.post_send(buffer, to=to), f"at most the port's MTU, {mtu} bytes"),
        (lambda: a.post_write(buffer[:1], buffer.remote), "does not have that operation"),
        (lambda: rig.a.post_send(buffer[:1], to=to), "only a UD queue pair takes `to`"),
        (lambda: stranger.post_send([], to=to), "another protection domain"),
        (lambda: a.connect(b.endpoint), "does not connect"),
        (lambda: a.reply_path(a.post_send([], to=to).wait(timeout=SOON)), "only a datagram"),
    ]:
        with pytest.raises(ValueError, match=words):
            post()


@pytest.mark.lab_only
def test_a_path_from_an_empty_gid_entry_lists_those_in_use(rig):
    with pytest.raises(AddressError, match=r"GID index 200 .* is empty.*::ffff:192\.0\.2\.1"):
        rig.pd.create_address_handle(Path(gid="192.0.2.1", source_gid_index=200))
    with pytest.raises(ValueError, match="needs a GID, not a LID"):
        rig.pd.create_address_handle(Path(lid=4))


@pytest.mark.lab_only
def test_multicast_reaches_each_attached_queue_pair_until_it_detaches(rig, qps):
    sender = rig.qp(QPType.UD)
    handle = rig.keep(rig.pd.create_address_handle(Path(gid=ALL_NODES)))
    group = Destination(handle, 0xFFFFFF, sender.endpoint.qkey)
    for qp in qps:
        qp.attach_multicast(ALL_NODES)
    received = [qp.post_recv(rig.buffer(64)) for qp in qps]
    sender.post_send(rig.buffer(b"all"), to=group)
    assert [work.wait(timeout=SOON).data for work in received] == [b"all", b"all"]

    qps[0].detach_multicast(ALL_NODES)
    left, stayed = (qp.post_recv(rig.buffer(64)) for qp in qps)
    sender.post_send(rig.buffer(b"some"), to=group)
    assert stayed.wait(timeout=SOON).data == b"some"
    assert not left.done
    with pytest.raises(ValueError, match="is not attached"):
        qps[0].detach_multicast(ALL_NODES)
    with pytest.raises(ValueError, match="only a UD queue pair"):
        rig.a.attach_multicast(ALL_NODES)


@pytest.mark.lab_only
def test_closing_a_queue_pair_detaches_it_from_its_groups(rig):
    with no_leaks(), rig.pd.create_qp(QPType.UD, rig.cq) as qp:
        qp.attach_multicast(ALL_NODES)
