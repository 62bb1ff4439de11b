"""Requests and responses, against the kernel's management agent and against a plain queue pair."""

import asyncio
import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv6Address, ip_address

import pytest

import rdmapy
import rdmapy.aio.gsi
from rdmapy import gsi
from tests.support.gsi import GET, numbered, response_to
from tests.support.processes import wait_until

pytestmark = pytest.mark.needs("gsi")


@pytest.fixture
def background():
    with ThreadPoolExecutor(8) as executor:
        yield executor.submit


def test_the_kernel_answers_a_get(rdma_device, rdma_address):
    with gsi.GsiPort(rdma_device, port=1) as manager:
        assert manager.pkeys == tuple(key for key in rdma_device.port(1).pkeys if key & 0x7FFF)
        reply = manager.request(rdma_address, GET, pkey=0xFFFF, timeout=5)
    assert (reply.mad.method, reply.mad.status, reply.mad.attribute_id) == (0x81, 0x000C, 0x10)
    assert (reply.pkey, reply.source_qp) == (0xFFFF, 1)


@pytest.mark.lab_only
def test_every_form_of_address_reaches_the_kernel(rdma_device, port):
    four, six = IPv6Address("::ffff:192.0.2.1"), IPv6Address("2001:db8::1")
    entry = next(gid for gid in rdma_device.port().gids if gid.address == four)
    forms = {
        "192.0.2.1": four, ip_address("192.0.2.1"): four, "::ffff:192.0.2.1": four, four: four,
        entry: four, rdmapy.Path(gid=four, service_level=3): four, "2001:db8::1": six, six: six,
    }  # fmt: skip
    assert {form: port.request(form, GET).source.gid for form in forms} == forms


@pytest.mark.lab_only
def test_an_address_that_cannot_work_says_why(port):
    with pytest.raises(ValueError, match="Ethernet, where a path needs a GID"):
        port.request(7, GET)
    with pytest.raises(rdmapy.AddressError, match="no RDMA device serves"):
        port.request("127.0.0.1", GET)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"to": None}, TypeError, "destination must be"),
        ({"to": 0xC000}, ValueError, "a LID must be"),
        ({"mad": b"x"}, TypeError, "must be a Mad"),
        ({"mad": response_to(GET)}, ValueError, "is a response"),
        ({"mad": dataclasses.replace(GET, data=bytes(233))}, ValueError, "data"),
        ({"pkey": 0x10000}, ValueError, "pkey must be"),
        ({"pkey": 1, "pkey_index": 2}, ValueError, "not both"),
        ({"qp_number": 0}, ValueError, "qp_number must be"),
        ({"retries": -1}, ValueError, "retries must be"),
    ],
)
def test_a_bad_argument_sends_nothing(rdma_device, rdma_address, arguments, error, words):
    with gsi.GsiPort(rdma_device, recv_depth=1) as port:
        with pytest.raises(error, match=words):
            port.request(**{"to": rdma_address, "mad": GET, **arguments})
        assert port.stats.sent == 0


@pytest.mark.lab_only
def test_a_response_arrives_on_the_partition_of_its_request(port, rdma_address):
    replies = [port.request(rdma_address, GET, pkey=pkey) for pkey in (0x7FFF, 0x0001, 0x8002)]
    assert [(r.pkey, r.pkey_index) for r in replies] == [(0xFFFF, 0), (0x8001, 2), (0x0002, 3)]


@pytest.mark.lab_only
def test_a_silent_peer_is_asked_again_and_then_given_up(port, peer, rdma_address):
    port.request(rdma_address, GET)  # so that the first try is not held up by imports
    start = time.monotonic()
    with pytest.raises(rdmapy.TimedOut, match=r"P_Key 0x0002, to 3 tries.*limited member"):
        port.request(rdma_address, GET, pkey=2, qp_number=peer.number, retries=2, timeout=0.9)
    assert time.monotonic() - start >= 0.9
    tries = [peer.receive() for _ in range(3)]
    assert tries == [tries[0]] * 3
    assert (port.stats.retries, port.stats.timeouts) == (2, 1)

    peer.send(response_to(tries[0][0]), tries[0][1])
    wait_until(lambda: port.stats.late == 1)


@pytest.mark.lab_only
def test_stray_short_and_duplicate_datagrams_are_counted(port, peer, rdma_address, background):
    asking = background(port.request, rdma_address, GET, qp_number=peer.number, retries=0)
    request, source_qp = peer.receive()
    right = response_to(request, status=7)
    peer.send(response_to(request, transaction_id=5), source_qp)
    peer.send(response_to(request, mgmt_class=0x04), source_qp)
    peer.send(response_to(request), port.partitions[1].qp_number)
    for short in (b"", right.pack()[:23], right.pack()[:255]):
        peer.send(short, source_qp)
    wait_until(lambda: port.stats.received == 6)
    peer.send(right, source_qp)
    peer.send(response_to(request), source_qp)

    assert asking.result().mad == right
    wait_until(lambda: port.stats.received == 8)
    assert port.stats == gsi.GsiStats(sent=1, received=8, stray=3, short=3, duplicate=1)
    with pytest.raises(rdmapy.TimedOut):
        port.receive(timeout=0)


@pytest.mark.lab_only
def test_a_datagram_that_is_too_long_does_no_lasting_harm(port, peer, rdma_address):
    before = port.partitions
    peer.send(bytes(300), before[0].qp_number)
    assert port.request(rdma_address, GET).mad.status == 0x000C
    assert port.partitions == before


@pytest.mark.lab_only
@pytest.mark.concurrency
def test_responses_in_any_order_find_their_threads(port, peer, rdma_address, background):
    options = {"qp_number": peer.number, "retries": 0, "timeout": 20}
    asking = [
        background(port.request, rdma_address, numbered(n), pkey=port.pkeys[n % 3], **options)
        for n in range(8)
    ]
    for request, source_qp in reversed([peer.receive() for _ in asking]):
        peer.send(response_to(request), source_qp)
    assert [future.result().mad.attribute_modifier for future in asking] == list(range(8))


@pytest.mark.lab_only
def test_a_reply_leaves_by_the_queue_pair_that_the_request_came_to(port, peer, rdma_address):
    for number, partition in enumerate(port.partitions, 1):
        peer.send(dataclasses.replace(GET, transaction_id=number), partition.qp_number)
        message = port.receive(timeout=10)
        assert (message.pkey, message.pkey_index) == (partition.pkey, partition.pkey_index)
        assert (str(message.source.gid.ipv4_mapped), message.source_qp) == (
            rdma_address,
            peer.number,
        )
        port.reply(message, response_to(GET))
        answer, source_qp = peer.receive()
        assert (answer.transaction_id, source_qp) == (number, partition.qp_number)
    assert port.poll_sends() == []


def test_the_response_to_a_plain_send_joins_the_stream(rdma_device, rdma_address):
    with gsi.GsiPort(rdma_device, recv_depth=2) as port:
        for number in range(1, 6):
            port.send(rdma_address, dataclasses.replace(GET, transaction_id=number))
            assert port.receive(timeout=10).mad.transaction_id == number


def test_close_ends_every_wait_at_once(port, peer, rdma_address, rdma_link, background):
    nobody = str(ip_address(rdma_link.b.address) + 70)
    with port:
        waits = [
            background(port.receive),
            background(port.wait_sends),
            background(port.request, rdma_address, GET, qp_number=peer.number, timeout=None),
        ]
        peer.receive()
        waits.append(background(port.request, nobody, GET, timeout=None))
        wait_until(lambda: port._addresses._awaited, timeout=5)
    for wait in waits:
        assert isinstance(wait.exception(timeout=1.5), rdmapy.ClosedError)


def test_requests_cross_a_lossy_link_many_at_once(rdma_link):
    async def ask(port):
        await port.request(rdma_link.b.address, GET)
        rdma_link.set(loss=0.2)
        return await asyncio.gather(
            *(
                port.request(rdma_link.b.address, numbered(n), retries=99, timeout=20)
                for n in range(40)
            )
        )

    with (
        rdmapy.open_device(rdma_link.a.device) as device,
        rdmapy.aio.gsi.GsiPort(device) as port,
    ):
        replies = asyncio.run(ask(port))
        assert port.stats.retries > 0
    assert [(r.mad.attribute_modifier, r.mad.status) for r in replies] == [
        (n, 0x000C) for n in range(40)
    ]
    assert {str(reply.source.gid.ipv4_mapped) for reply in replies} == {rdma_link.b.address}


def test_a_host_behind_another_device_is_refused_with_that_name(rdma_link):
    with (
        rdmapy.open_device(rdma_link.a.device) as device,
        gsi.GsiPort(device) as port,
        pytest.raises(rdmapy.AddressError, match="leaves by port 1 of rxe0"),
    ):
        port.request("192.0.2.1", GET)


def test_two_ports_talk_under_asyncio_through_a_small_ring(rdma_device, rdma_address):
    async def serve(server):
        while True:
            message = await server.receive()
            await server.reply(message, response_to(message.mad))

    async def talk(client, server):
        to = {"qp_number": server.partitions[0].qp_number, "retries": 0}
        abandoned = asyncio.ensure_future(client.request(rdma_address, GET, **to))
        message = await server.receive(timeout=10)
        abandoned.cancel()
        await asyncio.wait([abandoned])
        await server.reply(message, response_to(GET))

        serving = asyncio.ensure_future(serve(server))
        asking = (client.request(rdma_address, numbered(n), timeout=20, **to) for n in range(12))
        replies = await asyncio.gather(*asking)
        serving.cancel()
        assert [reply.mad.attribute_modifier for reply in replies] == list(range(12))
        assert client.stats.late == 1

        await client.send(rdma_address, GET, qp_number=to["qp_number"], context="mine")
        assert [done.context for done in await client.wait_sends(timeout=10)] == ["mine"]

    with (
        rdmapy.aio.gsi.GsiPort(rdma_device, qkey=0x1234, send_depth=2, recv_depth=32) as client,
        rdmapy.aio.gsi.GsiPort(rdma_device, qkey=0x1234, recv_depth=32) as server,
    ):
        asyncio.run(talk(client, server))
