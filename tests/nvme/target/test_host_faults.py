"""How our own host handles each fault that the target can inject."""

import dataclasses
import os
import time

import pytest

import rdmapy
from rdmapy import nvme
from rdmapy.nvme import AdminOpcode, CMStatus, FabricsType, IOOpcode, Status
from tests.support.connections import reason
from tests.support.nvme_target import connect, discover, open_queue
from tests.support.processes import wait_until

DATA = os.urandom(4096)


@pytest.fixture(scope="module")
def shared(rdma_address):
    with nvme.Target(rdma_address, 0) as target, connect(target, io_queues=2) as controller:
        yield target, controller, controller.namespace(1)


@pytest.fixture
def target(shared):
    """One for all tests, which therefore remove their rules."""
    shared[0].namespaces[0].write(0, DATA)
    shared[0].clear_records()
    return shared[0]


@pytest.fixture
def controller(shared):
    if not shared[1].connected:
        shared[1].reconnect()
    return shared[1]


@pytest.fixture
def disk(shared, controller):
    return shared[2]


def patch(offset, size, number):
    def replace(seen, data):
        return data[:offset] + number.to_bytes(size, "little") + data[offset + size :]

    return replace


def identifying(kind):
    return lambda seen: seen.command.cdw10 & 0xFF == kind


def test_each_reject_status_is_named(target):
    for status in [*CMStatus, CMStatus(0x1234)]:
        with target.reject(status), pytest.raises(nvme.ConnectRejected) as caught:
            open_queue(target)
        assert caught.value.reason == reason(rdmapy.RejectReason.CONSUMER_DEFINED)
        assert caught.value.nvme_status == status
        assert f"NVMe status {int(status)} ({status.text})" in str(caught.value)
    assert len(target.requests) == 10


@pytest.mark.needs("infiniband_cm")
def test_reject_data_of_another_protocol_is_kept_and_not_read_as_a_status(target):
    for data in (b"", b"busy", bytes(range(1, 149))):
        with target.reject(data), pytest.raises(nvme.ConnectRejected) as caught:
            open_queue(target)
        assert caught.value.nvme_status is None
        assert caught.value.private_data == data.ljust(148, b"\0")
        assert target.requests[-1].rejected_with == data


def test_a_late_refusal_leaves_no_queue_behind(target, controller):
    with target.reject(CMStatus.NO_RESOURCES, queue_id=2), pytest.raises(nvme.ConnectRejected):
        connect(target, io_queues=2)
    busy = target.on(FabricsType.CONNECT, queue_id=1).fail(0x181, do_not_retry=False)
    with busy, pytest.raises(nvme.CommandError, match="controller busy") as caught:
        connect(target)
    assert not caught.value.do_not_retry
    wait_until(lambda: target.connections == 1 + len(controller.io_queues))


def test_a_failed_command_carries_its_status_and_does_nothing(target, disk):
    for status in (Status.WRITE_FAULT, Status.ANA_TRANSITION, 0x7C5):
        target.on(IOOpcode.WRITE, times=1).fail(status, result=7)
        with pytest.raises(nvme.CommandError) as caught:
            disk.write(0, bytes(4096))
        assert (caught.value.status, caught.value.result) == (status, 7)
        assert target.commands[-1].status == status
    assert disk.read(0, blocks=8) == DATA


def test_one_failed_part_fails_a_split_transfer_and_spares_the_controller(target, controller, disk):
    target.on(IOOpcode.READ, skip=1, times=1).fail(Status.UNRECOVERED_READ_ERROR)
    with pytest.raises(nvme.CommandError, match="LBA 2048"):
        disk.read_into(0, bytearray(controller.max_transfer + 512))
    assert controller.connected


def test_a_delayed_completion_is_overtaken_and_then_arrives(target, disk):
    target.on(IOOpcode.READ, lba=0, times=1).delay(0.3)
    started = time.monotonic()
    slow = disk.submit_read(0, blocks=8, queue_id=1)
    assert disk.read(1, queue_id=1) == DATA[512:1024]
    assert slow.wait().data == DATA
    assert time.monotonic() - started >= 0.3


def test_a_held_command_times_out_and_can_be_waited_for_again(target, disk):
    with target.on(IOOpcode.READ, lba=0).hold() as rule:
        held = disk.submit_read(0, blocks=8, queue_id=1)
        rule.wait(timeout=10)
        assert disk.read(1, queue_id=1) == DATA[512:1024]
        with pytest.raises(TimeoutError, match="Read"):
            held.wait(timeout=0.05)
        assert [seen.status for seen in target.commands] == [None, Status.SUCCESS]
        rule.release()
        assert held.wait().data == DATA
        again = disk.submit_read(0)
        rule.wait(2, timeout=10)
    assert again.wait().data == DATA[:512]


def test_held_commands_fill_the_queue(target, disk):
    with target.on(IOOpcode.WRITE).hold() as rule:
        held = [disk.submit_write(64, DATA * 2, queue_id=2) for _ in range(4)]
        rule.wait(4, timeout=10)
        with pytest.raises(rdmapy.QueueFull):
            disk.submit_write(64, DATA, queue_id=2)
    assert [request.wait().status for request in held] == [Status.SUCCESS] * 4


def test_a_held_command_can_be_aborted(target, controller, disk):
    with target.on(IOOpcode.READ).hold() as rule:
        held = disk.submit_read(0)
        rule.wait(timeout=10)
        wait_until(lambda: controller.abort(held))
        assert held.wait(check=False).status == Status.ABORT_REQUESTED
    assert not controller.abort(held)
    assert disk.read(0) == DATA[:512]


def test_a_dropped_completion_times_out_and_fails_with_the_controller(target, controller, disk):
    rule = target.on(IOOpcode.WRITE, times=1).drop()
    dropped = disk.submit_write(0, b"x" * 512, queue_id=1)
    assert disk.read(0, queue_id=1) == b"x" * 512
    with pytest.raises(TimeoutError):
        dropped.wait(timeout=0.05)
    assert rule.hits == 1
    target.disconnect()
    with pytest.raises(rdmapy.Disconnected, match="got no answer"):
        dropped.wait()
    assert not controller.connected


def test_giving_up_on_a_read_in_place_loses_the_controller(target, controller, disk):
    with target.on(IOOpcode.READ).hold(), pytest.raises(TimeoutError):
        disk.read_into(0, bytearray(4096), timeout=0.2)
    assert not controller.connected


def test_a_disconnect_fails_the_commands_of_every_queue(target, controller, disk):
    with target.on(IOOpcode.READ).hold() as rule:
        held = [disk.submit_read(0, queue_id=queue) for queue in (1, 2)]
        rule.wait(2, timeout=10)
        target.on(IOOpcode.FLUSH, times=1).disconnect()
        for wait in (disk.flush, *(request.wait for request in held)):
            with pytest.raises(rdmapy.Disconnected):
                wait()
    controller.reconnect()
    assert disk.read(0, blocks=8) == DATA


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda match: match.complete_twice(), "a second time"),
        (lambda match: match.wrong_id(), "no such command is outstanding"),
        (lambda match: match.replace_completion(lambda _, true: true.pack()[:8]), "of 8 bytes"),
        (lambda match: match.replace_completion(b""), "of 0 bytes"),
        (lambda match: match.replace_completion(lambda _, true: true.pack() + b"?"), "of 17 bytes"),
    ],
    ids=["twice", "wrong id", "short", "empty", "long"],
)
def test_a_completion_that_breaks_the_protocol_ends_the_queue(
    target, controller, disk, fault, complaint
):
    fault(target.on(IOOpcode.READ, times=1))
    with pytest.raises(rdmapy.ProtocolError, match=complaint):  # noqa: PT012
        disk.read(0, queue_id=1)
        disk.read(0, queue_id=1)  # the first of two completions is a good one
    assert not controller.connected


def test_a_completion_far_too_long_ends_the_queue(target, controller, disk):
    target.on(IOOpcode.READ, times=1).replace_completion(bytes(4096))
    with pytest.raises(rdmapy.Disconnected):
        disk.read(0)
    assert not controller.connected


@pytest.mark.parametrize("length", [4096, 16384], ids=["in capsule", "keyed"])
def test_a_corrupted_write_differs_in_one_byte(target, disk, length):
    target.on(IOOpcode.WRITE, times=1).corrupt(-1)
    disk.write(0, bytes(length))
    assert disk.read(0, blocks=length // 512) == bytes(length - 1) + b"\xff"
    with pytest.raises(nvme.CommandError) as caught:
        disk.compare(0, bytes(length))
    assert caught.value.status == Status.COMPARE_FAILURE


def test_a_corrupted_read_leaves_the_namespace_alone(target, disk):
    target.on(IOOpcode.READ, lba=range(2, 4), times=1).corrupt(5)
    damaged = disk.read(0, blocks=8)
    assert [at for at in range(4096) if damaged[at] != DATA[at]] == [2 * 512 + 5]
    assert disk.read(0, blocks=8) == DATA


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda match: match.complete_twice(), rdmapy.ProtocolError),
        (lambda match: match.wrong_id(), rdmapy.ProtocolError),
        (lambda match: match.replace_completion(b"short"), rdmapy.ProtocolError),
        (lambda match: match.replace_completion(b""), rdmapy.ProtocolError),
        (lambda match: match.disconnect(), rdmapy.Disconnected),
        (lambda match: match.drop(), TimeoutError),
        (lambda match: match.fail(Status.UNRECOVERED_READ_ERROR), nvme.CommandError),
    ],
    ids=["twice", "wrong id", "short", "empty", "disconnect", "drop", "fail"],
)
def test_a_fault_stops_a_load_with_every_command_accounted_for(target, disk, fault, error):
    rule = fault(target.on(IOOpcode.READ, skip=10, times=1))
    load = disk.run_load(count=40, check=False, timeout=0.7 if error is TimeoutError else 20)
    assert rule.hits == 1
    assert isinstance(load.error, error)
    assert load.submitted == load.completed + load.failed + load.lost


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        (lambda target: target.on(IOOpcode.READ, lba=17).corrupt(100), "CORRUPT"),
        (lambda target: target.on(IOOpcode.WRITE, lba=17).corrupt(100), "CORRUPT"),
        (lambda target: target.on(IOOpcode.WRITE, lba=17, skip=1).fail(Status.SUCCESS), "STALE"),
        (
            lambda target: target.on(IOOpcode.READ, lba=17).replace_data(
                lambda seen, data: target.namespaces[0].read(16)
            ),
            "MISPLACED",
        ),
    ],
    ids=["bad read", "bad write", "lost write", "wrong block"],
)
def test_a_verifying_load_names_the_damaged_block(target, disk, fault, found):
    with fault(target), pytest.raises(nvme.VerificationError) as caught:
        disk.run_load(size=512, lba=16, blocks=8, count=16, write_fraction=1, verify=True)
    assert [(bad.lba, bad.fault.name) for bad in caught.value.bad_blocks] == [(17, found)]


def test_a_doubled_completion_does_not_invalidate_a_key_twice(target):
    with connect(target, remote_invalidation=True) as controller:
        disk = controller.namespace(1)
        target.on(IOOpcode.READ, times=1).complete_twice()
        assert disk.read(0) == DATA[:512]
        with pytest.raises(rdmapy.ProtocolError, match="a second time"):
            disk.read(0)


def test_an_absurd_discovery_log_is_a_protocol_error(target):
    log = target.on(AdminOpcode.GET_LOG_PAGE)
    with connect(target, subsystem=nvme.DISCOVERY_NQN) as service:
        with log.replace_data(patch(8, 8, 1 << 60)), pytest.raises(rdmapy.ProtocolError) as caught:
            service.discovery_log()
        assert str(1 << 60) in str(caught.value)
        with log.replace_data(patch(16, 2, 1)), pytest.raises(rdmapy.ProtocolError, match="format"):
            service.discovery_log()
        restless = log.call(lambda seen: target.set_allowed_hosts(None))
        with restless, pytest.raises(rdmapy.ProtocolError, match="changed"):
            service.discovery_log()


def test_a_discovery_log_that_changes_while_it_is_read_is_read_again(scripted_target):
    late = "nqn.2026-12.test:late"
    match = scripted_target.on(AdminOpcode.GET_LOG_PAGE, skip=1, times=1)
    match.call(lambda seen: scripted_target.add_subsystem(late))
    assert discover(scripted_target)[-1].subsystem_nqn == late


@pytest.mark.parametrize(
    ("change", "complaint"),
    [(patch(1792, 4, 0), "IOCCSZ"), (patch(78, 2, 0xABC), "controller id")],
    ids=["capsule size", "controller id"],
)
def test_an_impossible_controller_is_a_protocol_error(target, change, complaint):
    rule = target.on(AdminOpcode.IDENTIFY).replace_data(change)
    with rule, pytest.raises(rdmapy.ProtocolError, match=complaint):
        connect(target)


def test_absurd_limits_of_a_controller_are_cut_down(target):
    def boast(seen, data):
        most = {"mdts": 0xFF, "maxcmd": 0xFFFF, "nn": 0xFFFF_FFFF, "ioccsz": 0xFFFF_FFFF}
        return dataclasses.replace(nvme.ControllerInfo.unpack(data), **most).pack()

    target.on(AdminOpcode.IDENTIFY, when=identifying(1), times=1).replace_data(boast)
    with connect(target) as controller:
        assert controller.max_transfer <= 8 << 20
        assert controller.namespace_ids() == [1]
        assert controller.namespace(1).read(0, blocks=8) == DATA


def test_absurd_namespaces_are_protocol_errors(target, controller, disk):
    for kind, change, ask in [
        (0, patch(130, 1, 60), lambda: controller.namespace(1)),  # blocks of 2**60 bytes
        (0, patch(26, 1, 9), lambda: controller.namespace(1)),  # a format that is not listed
        (2, b"\1\0\0\0" * 1024, controller.namespace_ids),
        (3, b"\3\xff" * 2048, disk.descriptors),
    ]:
        rule = target.on(AdminOpcode.IDENTIFY, when=identifying(kind)).replace_data(change)
        with rule, pytest.raises(rdmapy.ProtocolError):
            ask()
    assert controller.connected


def test_a_fatal_status_is_a_protocol_error(target):
    status = target.on(FabricsType.PROPERTY_GET, when=lambda seen: seen.command.cdw11 == 0x1C)
    fatal = status.replace_completion(lambda seen, true: dataclasses.replace(true, result=2))
    with fatal, pytest.raises(rdmapy.ProtocolError, match="fatal"):
        connect(target)


def test_unanswered_keep_alives_lose_the_controller(target):
    with connect(target, keep_alive=1.5, io_queues=0) as controller:
        with target.on(AdminOpcode.KEEP_ALIVE).drop() as rule:
            rule.wait(timeout=10)
            while controller.connected:  # other commands keep the target's own timer from expiring
                try:
                    controller.admin.get_property(nvme.Property.STATUS)
                except rdmapy.Disconnected:
                    break
                time.sleep(0.1)
        with pytest.raises(rdmapy.Disconnected, match="keep-alive"):
            controller.namespace_ids()
