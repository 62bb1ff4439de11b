import asyncio

import pytest

import rdmapy
from rdmapy import nvme
from rdmapy.aio import nvme as anvme


@pytest.mark.parametrize("name", ["Controller", "Namespace", "Queue", "Request"])
def test_a_face_has_every_member_of_its_blocking_class(name):
    def members(module):
        return {member for member in dir(getattr(module, name)) if not member.startswith("_")}

    assert members(anvme) - {"aclose"} == members(nvme)


@pytest.mark.lab_only
def test_more_tasks_than_the_queue_holds_all_get_their_data(target):
    async def main():
        entries = await anvme.discover(target.address)
        subsystem = entries[-1].subsystem_nqn
        async with anvme.connect(target.address, subsystem=subsystem, queue_depth=4) as ctrl:
            ns = await ctrl.namespace(1)
            blocks = [bytes([n]) * 512 for n in range(12)]
            await asyncio.gather(*(ns.write(lba, data) for lba, data in enumerate(blocks)))
            assert await asyncio.gather(*map(ns.read, range(12))) == blocks
            assert (await ns.submit_read(5).wait()).data == blocks[5]
            with pytest.raises(nvme.CommandError, match="invalid opcode"):
                await ctrl.admin.execute(nvme.Command(opcode=0x7E))
        assert "configuration = 0x464061" in ctrl.admin.history[-2]

    asyncio.run(main())


@pytest.mark.lab_only
@pytest.mark.concurrency
def test_other_tasks_run_during_a_load_and_cancelling_it_loses_the_controller(target):
    async def main():
        async with anvme.connect(target.address, subsystem=target.subsystem) as ctrl:
            ns = await ctrl.namespace(1)
            load = asyncio.create_task(ns.run_load(duration=60))
            event = asyncio.create_task(ctrl.get_event())
            await asyncio.sleep(0.1)
            assert await ctrl.namespace_ids() == [1]
            load.cancel()
            with pytest.raises(rdmapy.Disconnected, match="a load was interrupted"):
                await event
            await ctrl.reconnect()
            assert (await ns.run_load(count=10)).completed == 10

    asyncio.run(main())
