"""Fused commands, Verify, Copy and the decoded logs."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import rdmapy
from rdmapy import nvme
from rdmapy.nvme import IOOpcode, Status
from rdmapy.nvme.host.guards import guards
from tests.support.nvme_target import connect

BLOCK = 512


def block(number):
    return number.to_bytes(BLOCK, "little")


def test_a_failed_comparison_writes_nothing(scripted_target):
    with connect(scripted_target, queue_depth=2) as ctrl:
        ns = ctrl.namespace(1)
        ns.compare_and_write(0, block(0), block(1))
        with pytest.raises(nvme.CommandError) as caught:
            ns.compare_and_write(0, block(0), block(2))
        assert (caught.value.status, ns.read(0)) == (Status.COMPARE_FAILURE, block(1))
        with pytest.raises(ValueError, match="old has 512 bytes, but new has 1024"):
            ns.compare_and_write(0, block(1), 2 * block(2))
    with connect(scripted_target, queue_depth=1) as ctrl, pytest.raises(ValueError, match="of 2"):
        ctrl.namespace(1).compare_and_write(0, block(1), block(2))


def test_a_guard_that_refuses_the_write_keeps_the_compare_back_too(scripted_target):
    def refuse_writes(queue, command):
        if queue.queue_id and command[0] == IOOpcode.WRITE:
            raise PermissionError

    with connect(scripted_target) as ctrl:
        ns = ctrl.namespace(1)
        guards.append(refuse_writes)
        try:
            with pytest.raises(PermissionError):
                ns.compare_and_write(0, block(0), block(1))
        finally:
            guards.remove(refuse_writes)
        assert "Connect" in ctrl.io_queues[0].history[-1]


@pytest.mark.concurrency
def test_threads_count_together_on_one_queue(scripted_target):
    def count(_):
        while True:
            old = ns.read(0)
            try:
                return ns.compare_and_write(0, old, block(int.from_bytes(old, "little") + 1))
            except nvme.CommandError as error:
                if error.status != Status.COMPARE_FAILURE:
                    raise

    with connect(scripted_target, queue_depth=3, in_capsule=False) as ctrl:
        ns = ctrl.namespace(1)
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(count, range(30)))
        assert ns.read(0) == block(30)


def test_copy_and_verify_reach_the_blocks_asked_for(scripted_target):
    def few_blocks_at_once(seen, data):
        return data[:74] + b"\3\0" + data[76:]

    scripted_target.on(nvme.AdminOpcode.IDENTIFY, when=lambda s: s.command.cdw10 == 0).replace_data(
        few_blocks_at_once
    )
    with connect(scripted_target) as ctrl:
        ns = ctrl.namespace(1)
        ns.write(0, data := os.urandom(8 * BLOCK))
        ns.copy(0, 9, blocks=8)
        assert ns.read(8, blocks=10) == block(0) + data + block(0)
        assert sum("Copy" in line for line in ctrl.io_queues[0].history) == 3
        with pytest.raises(ValueError, match="overlap"):
            ns.copy(0, 7, blocks=8)
        ns.verify_blocks(0, blocks=9)
        scripted_target.on(IOOpcode.VERIFY).fail(Status.UNRECOVERED_READ_ERROR)
        with pytest.raises(nvme.CommandError, match=r"Verify \(namespace 1, LBA 2, 5 blocks\)"):
            ns.verify_blocks(2, blocks=5)


def test_a_long_ana_log_is_read_in_parts_and_a_cut_one_refused(scripted_target):
    group = nvme.ANAGroup(group_id=1, state=nvme.ANAState.CHANGE, nsids=tuple(range(1, 1021)))
    log = nvme.ANALog(groups=(group,))
    with connect(scripted_target) as ctrl:
        ctrl._core.association.max_transfer = 4096
        pages = scripted_target.on(nvme.AdminOpcode.GET_LOG_PAGE)
        with pages.respond(lambda seen, _: log.pack()[seen.command.cdw12 :]):
            assert ctrl.ana_log() == log
        pages.respond(bytes(8) + b"\xff\xff")
        with pytest.raises(rdmapy.ProtocolError, match="counts 65535 groups"):
            ctrl.ana_log()


@pytest.mark.lab_only
def test_linux_is_not_sent_what_it_cannot_fuse(ns):
    with pytest.raises(nvme.Unsupported, match="FUSES is 0x0"):
        ns.compare_and_write(0, block(0), block(1))


@pytest.mark.lab_only
def test_linuxs_logs_and_events_are_decoded(target, ctrl):
    assert ctrl.effects_log().io.keys() >= {IOOpcode.READ, IOOpcode.WRITE}
    assert len(ctrl.firmware_log().revisions) == 7
    added = target.add_namespace(size=1 << 20)
    assert ctrl.get_event(timeout=30).kind is nvme.EventKind.NAMESPACES_CHANGED
    assert (ctrl.changed_namespaces(), ctrl.changed_namespaces()) == ([added.nsid], [])
    (group,) = ctrl.ana_log().groups
    assert (group.state, group.nsids) == (nvme.ANAState.OPTIMIZED, (1, added.nsid))


@pytest.mark.lab_only
def test_a_controller_id_is_asked_for(target):
    with pytest.raises(nvme.CommandError) as caught:
        connect(target, controller_id=5)
    assert caught.value.field == "controller_id"  # Linux has only dynamic controllers
