import asyncio
import functools

import pytest

import rdmapy
from rdmapy import Access, aio
from tests.support.connections import WAIT
from tests.support.resources import no_leaks

pytestmark = pytest.mark.device


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        with no_leaks():
            asyncio.run(test(**fixtures))

    return run


async def pair(address, **server_options):
    async with aio.listen(address, 0) as listener:
        return await asyncio.gather(
            aio.connect(*listener.address), listener.accept(timeout=WAIT, **server_options)
        )


@pytest.mark.needs("atomics")
@in_a_loop
async def test_messages_reads_writes_and_atomics(rdma_address):
    client, server = await pair(rdma_address)
    async with client, server:
        receiving = asyncio.create_task(server.recv())
        await client.send(b"hello")
        assert await receiving == b"hello"
        access = Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
        region, into = server.pd.allocate(16, access), bytearray(4)
        await client.write(b"data", region[8:].remote)
        await client.read(into, region[8:].remote)
        assert into == b"data"
        assert await client.fetch_add(region.remote, 2) == 0
        assert await client.compare_swap(region.remote, 2, 9) == 2
        with pytest.raises(TimeoutError):
            await client.recv(timeout=0.05)
        server.close()
        with pytest.raises(rdmapy.Disconnected):
            await client.recv()


@in_a_loop
async def test_a_request_can_be_rejected_or_accepted(rdma_address):
    async with await aio.listen(rdma_address, 0) as listener:
        connecting = asyncio.create_task(aio.connect(*listener.address, private_data=b"v0"))
        request = await listener.get_request(timeout=WAIT)
        assert request.private_data.startswith(b"v0")
        request.reject(b"too old")
        with pytest.raises(rdmapy.ConnectionRejected, match="too old"):
            await connecting
        connecting = asyncio.create_task(aio.connect(*listener.address))
        request = await listener.get_request(timeout=WAIT)
        async with request.accept(private_data=b"ok") as server, await connecting as client:
            assert (client.private_data[:2], client.address) == (b"ok", server.peer)


@in_a_loop
@pytest.mark.concurrency
async def test_cancelling_receives_loses_no_message(rdma_address):
    client, server = await pair(rdma_address)
    async with client, server:
        received = []
        for number in range(40):
            receiving = asyncio.create_task(server.recv())
            await asyncio.sleep(0)
            sending = asyncio.create_task(client.send(bytes([number])))
            for _ in range(number % 5):
                await asyncio.sleep(0)
            receiving.cancel()
            await asyncio.wait([sending, receiving])
            received += (
                await server.recv(timeout=WAIT) if receiving.cancelled() else receiving.result()
            )
    assert received == list(range(40))


@pytest.mark.needs("receiver_not_ready")
@in_a_loop
@pytest.mark.concurrency
async def test_a_cancelled_send_keeps_its_buffer_until_it_is_delivered(rdma_address):
    client, server = await pair(rdma_address, recv_depth=1)
    async with client, server:
        messages = [bytes([number]) * 100 for number in range(8)]
        for message in messages:
            sending = asyncio.create_task(client.send(message))
            await asyncio.sleep(0)
            sending.cancel()
        assert [await server.recv(timeout=WAIT) for _ in messages] == messages


@in_a_loop
@pytest.mark.concurrency
async def test_cancelling_connect_and_accept_leaks_nothing_and_loses_no_client(rdma_address):
    async with aio.listen(rdma_address, 0) as listener:
        abandoned = asyncio.create_task(aio.connect(*listener.address))
        async with await listener.get_request(timeout=WAIT):
            abandoned.cancel()
            await asyncio.wait([abandoned])
        connecting = asyncio.create_task(aio.connect(*listener.address))
        while True:
            accepting = asyncio.create_task(listener.accept())
            await asyncio.sleep(0)
            if not accepting.cancel():
                break
        async with await accepting as server, await connecting as client:
            assert server.peer == client.address


@in_a_loop
@pytest.mark.concurrency
async def test_close_wakes_every_waiting_task(rdma_address):
    client, server = await pair(rdma_address)
    async with server:
        tasks = [asyncio.create_task(client.recv()) for _ in range(3)]
        await asyncio.sleep(0.05)
        client.close()
        errors = await asyncio.gather(*tasks, return_exceptions=True)
    assert [type(error) for error in errors] == [rdmapy.ClosedError] * 3


@pytest.mark.needs("manual_connection")
@in_a_loop
async def test_work_completion_queues_and_events_can_be_awaited(rdma_address):
    with rdmapy.open_device() as device, rdmapy.CMChannel() as channel:
        pd, cq = device.create_pd(), device.create_cq(8)
        a, b = (pd.create_qp(rdmapy.QPType.RC, cq) for _ in range(2))
        a.connect(b.endpoint)
        b.connect(a.endpoint)
        memory = pd.allocate(8)
        receive = b.post_recv(memory)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(aio.wait(receive), 0.05)
        waiting = asyncio.create_task(aio.wait(receive))
        await asyncio.sleep(0)
        send = a.post_send(memory[:3])
        assert await aio.wait(cq, timeout=WAIT) == [send]
        assert (await waiting).length == 3

        cm_id = channel.create_id()
        event = asyncio.create_task(aio.get_event(channel))
        await asyncio.sleep(0)
        cm_id.resolve_address(rdma_address, 1)
        assert (await event).type == rdmapy.CMEventType.ADDRESS_RESOLVED
        with pytest.raises(TimeoutError):
            await aio.get_event(device, timeout=0.01)


@pytest.mark.timeout(240)
@in_a_loop
async def test_one_loop_serves_200_connections(rdma_address):
    async def echo(connection):
        async with connection:
            await connection.send(await connection.recv())
            with pytest.raises(rdmapy.Disconnected):
                await connection.recv()

    async def call(client, number):
        async with client:
            await client.send(b"%d" % number)
            return int(await client.recv(timeout=60))

    clients, servers = [], []
    async with aio.listen(rdma_address, 0) as listener:
        while len(clients) < 200:
            client, server = await asyncio.gather(
                aio.connect(*listener.address, recv_depth=1), listener.accept(recv_depth=1)
            )
            clients.append(client)
            servers.append(asyncio.create_task(echo(server)))
    answers = await asyncio.gather(*map(call, clients, range(200)))
    await asyncio.gather(*servers)
    assert answers == list(range(200))
