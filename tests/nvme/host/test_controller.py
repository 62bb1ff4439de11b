import os
import threading

import pytest

import rdmapy
from rdmapy import lab, nvme
from rdmapy.nvme import Command, Feature, LogPage, Property
from tests.support.resources import no_leaks

pytestmark = pytest.mark.lab_only


def connect(target, **options):
    return nvme.connect(target.address, subsystem=target.subsystem, **options)


def test_sizes_are_cut_to_the_controller_s_limits_and_nothing_leaks(target):
    with no_leaks(), connect(target, io_queues=2, queue_depth=1000, source=target.address) as ctrl:
        assert [(q.queue_id, q.depth) for q in ctrl.io_queues] == [(1, 127), (2, 127)]
        assert [q.reply.controller_rq_size for q in ctrl.io_queues] == [128, 128]
        ns = ctrl.namespace(1)
        assert {ns.submit_read(0).wait().queue_id for _ in range(2)} == {1, 2}
        assert "Connect (queue 2, depth 128)" in ctrl.io_queues[1].history[0]


def test_closing_shuts_the_controller_down(ctrl):
    ns = ctrl.namespace(1)
    ctrl.close()
    ctrl.close()
    *_, request, poll = ctrl.admin.history
    assert "Property Set (configuration = 0x464061): status 0x000" in request
    assert "Property Get (status): status 0x000" in poll
    with pytest.raises(rdmapy.ClosedError):
        ns.read(0)


@pytest.mark.concurrency
def test_closing_wakes_a_thread_that_waits_for_an_event(ctrl):
    threading.Timer(0.1, ctrl.close).start()
    with pytest.raises(rdmapy.ClosedError):
        ctrl.get_event(timeout=10)


@pytest.mark.concurrency
def test_a_dropped_controller_warns_and_leaks_nothing(target):
    with no_leaks():
        ctrl = connect(target)
        with pytest.warns(ResourceWarning, match="unclosed controller"):
            del ctrl


@pytest.mark.concurrency
def test_a_forked_child_cannot_use_or_harm_the_controller(ctrl):
    ns = ctrl.namespace(1)
    if (pid := os.fork()) == 0:
        try:
            ns.read(0)
        except rdmapy.ClosedError:
            ctrl.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    assert len(ns.read(0)) == 512


def test_identify_logs_and_features(ctrl):
    ns = ctrl.namespace(1)
    assert (ctrl.namespace_ids(), ns.blocks, ns.block_size) == ([1], 131072, 512)
    assert ns.info.raw[:8] == (131072).to_bytes(8, "little")
    assert ns.descriptors().uuid.version == 4
    with pytest.raises(ValueError, match="namespace 2 is not active"):
        ctrl.namespace(2)

    before = ctrl.smart_log().read_commands
    ns.read(0)
    assert ctrl.smart_log(nsid=1).read_commands == before + 1
    for nsid in (8, 9):
        failed = ctrl.io_queues[0].execute(Command(opcode=2, nsid=nsid), read=512, check=False)
    newest = ctrl.error_log()[0]
    assert (newest.status, newest.queue_id) == (failed.status, 1)
    assert newest.command_id == failed.command.command_id

    assert ctrl.get_feature(Feature.KEEP_ALIVE_TIMER) == 5000
    ctrl.set_feature(Feature.KEEP_ALIVE_TIMER, 9000)
    assert ctrl.get_feature(Feature.KEEP_ALIVE_TIMER) == 9000
    assert ctrl.admin.get_property(Property.STATUS) == 1
    assert ctrl.abort(failed) is False


def test_a_new_namespace_is_announced_even_after_a_wait_timed_out(target, ctrl):
    with pytest.raises(TimeoutError):
        ctrl.get_event(timeout=0.01)
    added = target.add_namespace(size=1 << 20)
    try:
        event = ctrl.get_event(timeout=5)
        assert (event.type, event.log_page) == (2, LogPage.CHANGED_NAMESPACES)
        assert ctrl.log_page(event.log_page, 4096)[:8] == added.nsid.to_bytes(8, "little")
    finally:
        target.remove_namespace(added)


def test_a_reset_gives_fresh_queues_and_keeps_namespaces_and_buffers(ctrl):
    ns, old = ctrl.namespace(1), ctrl.admin
    with ctrl.pd.allocate(512, rdmapy.Access.REMOTE_WRITE) as buffer:
        ns.write(3, b"r" * 512)
        ctrl.reset()
        ns.read_into(3, buffer)
        assert buffer.view == b"r" * 512
    assert any("(configuration = 0x460060)" in line for line in old.history)
    assert (old.connected, ctrl.connected) == (False, True)


def test_zeroes_are_not_written_by_a_block_size_that_has_changed(target, ctrl):
    added = target.add_namespace(size=1 << 20)
    ns = ctrl.namespace(added.nsid)
    target.remove_namespace(added)
    added = target.add_namespace(size=1 << 20, block_size=4096)
    ctrl.reconnect()
    with pytest.raises(ValueError, match="another block size now"):
        ns.write_zeroes(1)
    target.remove_namespace(added)


def test_a_long_discovery_log_is_read_in_pages_and_referrals_are_followed(rdma_address):
    with (
        lab.KernelTarget(rdma_address, 4430, subsystem="nqn.2026-12.test:near") as near,
        lab.KernelTarget(rdma_address, 4431, subsystem="nqn.2026-12.test:far") as far,
    ):
        names = {near.subsystem, *(f"nqn.2026-12.test:{n}" for n in range(6))}
        for name in names - {near.subsystem}:
            near.add_subsystem(name)
        near.add_referral(far.address, far.port)
        far.add_referral(near.address, near.port)

        def subsystems(**options):
            entries = nvme.discover(near.address, port=near.port, **options)
            return sorted(e.subsystem_nqn for e in entries if e.subsystem_type == 2)

        assert subsystems() == sorted(names)
        assert subsystems(follow_referrals=True) == sorted({*names, far.subsystem})


def test_a_raw_capsule_goes_out_as_it_is(ctrl):
    queue = ctrl.io_queues[0]
    flush = Command(opcode=0, nsid=1, command_id=0xFFFF, flags=0)
    answer = queue.submit_capsule(flush.pack()).wait(check=False).completion
    assert (answer.command_id, answer.status) == (0xFFFF, nvme.Status.INVALID_FIELD)

    twins = [queue.submit(Command(opcode=0, nsid=1, command_id=7)) for _ in range(2)]
    assert [twin.wait().completion.command_id for twin in twins] == [7, 7]

    with pytest.raises(rdmapy.Disconnected):
        queue.submit_capsule(bytes(63)).wait(timeout=10)


def test_a_refusal_names_the_command_and_brings_the_queue_s_history(ctrl):
    queue = ctrl.io_queues[0]
    with pytest.raises(nvme.CommandError) as caught:
        queue.execute(Command(opcode=1, nsid=9, cdw10=24), write=bytes(512), in_capsule=True)
    assert str(caught.value) == (
        "Write (namespace 9, LBA 24, 1 block) failed on I/O queue 1: "
        "status 0x00b (invalid namespace), do not retry."
    )
    assert caught.value.command.sgl == nvme.InCapsuleSGL(length=512)
    assert caught.value.history == queue.history
    assert [line.split()[2] for line in queue.history] == ["Connect", "Write"]
