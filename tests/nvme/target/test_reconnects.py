"""One fault makes one reconnect, however many threads or tasks meet it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import rdmapy
import rdmapy.aio.nvme
from rdmapy import nvme
from tests.support.nvme_target import connect
from tests.support.processes import wait_until

pytestmark = [pytest.mark.device, pytest.mark.concurrency]

CONNECT = nvme.FabricsType.CONNECT


def reconnects(target):
    return sum(not seen.request.queue_id for seen in target.requests) - 1


def meet_the_loss(ctrl):
    with pytest.raises(rdmapy.Disconnected):
        ctrl.namespace_ids()


def test_threads_that_meet_one_fault_reconnect_once(scripted_target):
    with connect(scripted_target) as ctrl, ThreadPoolExecutor(4) as threads:
        ns = ctrl.namespace(1)

        def work():
            with pytest.raises(rdmapy.Disconnected):
                ns.read(0)
            ctrl.reconnect()
            ns.flush()

        with scripted_target.on(nvme.IOOpcode.READ).hold() as rule:
            workers = [threads.submit(work) for _ in range(4)]
            rule.wait(4, timeout=30)
            scripted_target.disconnect()
        assert [worker.result() for worker in workers] == [None] * 4
        assert reconnects(scripted_target) == 1


def test_a_loss_that_another_has_mended_needs_no_reconnect(scripted_target):
    with connect(scripted_target, io_queues=0) as ctrl, ThreadPoolExecutor(1) as other:
        ctrl.disconnect()
        meet_the_loss(ctrl)
        other.submit(ctrl.reconnect).result()
        ctrl.reconnect()
        assert reconnects(scripted_target) == 1
        ctrl.reconnect()  # this one is deliberate
        assert reconnects(scripted_target) == 2

        ctrl.disconnect()
        meet_the_loss(ctrl)
        other.submit(ctrl.reconnect).result()
        ctrl.disconnect()  # lost again, unknown to this thread
        ctrl.reconnect()
        assert ctrl.namespace_ids() == [1]


def test_waiting_for_anothers_reconnect_has_its_own_timeout(scripted_target):
    with connect(scripted_target, io_queues=0) as ctrl, ThreadPoolExecutor(1) as other:
        with scripted_target.on(CONNECT).hold() as rule:
            first = other.submit(ctrl.reconnect)
            rule.wait(timeout=30)
            for call in ctrl.reconnect, ctrl.reset:
                with pytest.raises(TimeoutError, match="under way"):
                    call(timeout=0.01)
        first.result()
        wait_until(lambda: reconnects(scripted_target) == 1)
        assert ctrl.connected


def test_tasks_share_success_and_failure_but_not_cancellation(scripted_target):
    target = scripted_target

    async def main():
        async with rdmapy.aio.nvme.connect(
            target.address, port=target.port, subsystem=target.subsystem, io_queues=0
        ) as ctrl:

            async def work(late):
                with pytest.raises(rdmapy.Disconnected):
                    await ctrl.namespace_ids()
                while late and not ctrl.connected:
                    await asyncio.sleep(0.01)
                await ctrl.reconnect()

            ctrl.disconnect()
            await asyncio.gather(*map(work, (True, False, False, True)))
            assert reconnects(target) == 1

            target.reject(nvme.CMStatus.NO_RESOURCES, times=1)
            both = await asyncio.gather(ctrl.reconnect(), ctrl.reconnect(), return_exceptions=True)
            assert [error.nvme_status for error in both] == [nvme.CMStatus.NO_RESOURCES] * 2
            assert reconnects(target) == 2

            first, second = (asyncio.ensure_future(ctrl.reconnect()) for _ in range(2))
            await asyncio.sleep(0)
            first.cancel()
            await second
            assert await ctrl.namespace_ids() == [1]

    asyncio.run(main())
