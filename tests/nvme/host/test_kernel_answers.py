"""The kernel target's exact answers to right and wrong requests."""

import os

import pytest

import rdmapy
from rdmapy import nvme
from rdmapy.nvme import AdminOpcode, CMRequest, CMStatus, Command, IOOpcode, Property
from tests.support.capabilities import OLDER_KERNEL
from tests.support.connections import reason

pytestmark = pytest.mark.lab_only

IDENTIFY = Command(opcode=AdminOpcode.IDENTIFY, cdw10=1)
DNR, MORE = 0x4000, 0x2000
NEWER_KERNEL = not os.uname().release.startswith(("6.1.", "6.12."))
CLOSED = "nqn.2026-12.test:closed"


@pytest.fixture(scope="module")
def target(target):
    target.add_subsystem(CLOSED, allowed_hosts=[])
    return target


@pytest.fixture
def admin(target):
    with nvme.open_queue(target.address) as queue:
        yield queue


@pytest.fixture
def enabled(target, admin):
    """The id of a controller that has no I/O queue yet."""
    controller_id = admin.connect(target.subsystem)
    admin.enable()
    return controller_id


@pytest.fixture(scope="module")
def ctrl(target):
    with nvme.connect(target.address, subsystem=target.subsystem) as ctrl:
        yield ctrl


def io_queue(target, controller_id):
    return nvme.open_queue(
        target.address, request=CMRequest(queue_id=1, controller_id=controller_id)
    )


def refusal(call, *arguments, **options):
    """The status as the kernel logs it, the result, and the field at fault."""
    with pytest.raises(nvme.CommandError) as caught:
        call(*arguments, **options)
    error = caught.value
    flags = DNR * error.do_not_retry | MORE * error.completion.more
    return error.status | flags, error.result, error.field


def rejection(target, **options):
    with pytest.raises(nvme.ConnectRejected) as caught:
        nvme.open_queue(target.address, **options)
    return caught.value


def read(lba, blocks, nsid=1):
    return Command(opcode=IOOpcode.READ, nsid=nsid, cdw10=lba, cdw12=blocks - 1)


def test_discovery_lists_the_service_and_only_the_subsystem_that_admits_us(target):
    entries = nvme.discover(target.address)
    assert [(e.subsystem_type, e.subsystem_nqn) for e in entries] == [
        (3, nvme.DISCOVERY_NQN),
        (2, target.subsystem),
    ]
    assert {(e.controller_id, e.max_admin_depth, e.address, e.port) for e in entries} == {
        (0xFFFF, 32, target.address, 4420)
    }


def test_identify_gives_the_limits_and_keeps_the_raw_bytes(target, ctrl):
    info, maxcmd = ctrl.info, 1024 if OLDER_KERNEL else 128
    assert ctrl.admin.get_property(Property.CAPABILITIES) == 0x8200F00007F
    assert (info.mdts, info.maxcmd, info.sgls, info.ioccsz) == (8, maxcmd, 0x100005, 260)
    assert (info.subsystem_nqn, ctrl.max_transfer) == (target.subsystem, 1 << 20)
    assert ctrl.admin.execute(IDENTIFY, read=4096).data == info.raw


@pytest.mark.parametrize(("size", "depth"), [(512, 32), (4096, 32), (64 << 10, 32), (1 << 20, 2)])
def test_writes_read_back_one_at_a_time_and_many_at_once(ctrl, size, depth):
    ns, blocks = ctrl.namespace(1), size // 512
    ns.write(0, data := os.urandom(size))
    assert ns.read(0, blocks=blocks) == data
    parts = [bytes([n + 1]) + data[1:] for n in range(depth)]
    for request in [ns.submit_write(n * blocks, part) for n, part in enumerate(parts)]:
        request.wait()
    reads = [ns.submit_read(n * blocks, blocks=blocks) for n in range(depth)]
    assert [request.wait().data for request in reads] == parts


def test_flush_succeeds(ctrl):
    ctrl.namespace(1).flush()
    assert "Flush (namespace 1): status 0x000 (success)" in ctrl.io_queues[0].history[-1]


@pytest.mark.needs("infiniband_cm")
def test_a_wrong_port_is_reason_8_with_no_nvme_status(target):
    error = rejection(target, port=4421)
    assert (error.reason, error.nvme_status, error.private_data[:4]) == (8, None, bytes(4))
    assert "reason 8 (invalid service ID)" in str(error)


@pytest.mark.needs("infiniband_cm")
def test_cm_record_format_1_is_nvme_status_2(target):
    error = rejection(target, request=CMRequest(record_format=1))
    assert (error.reason, error.nvme_status) == (28, CMStatus.INVALID_RECORD_FORMAT)
    assert error.private_data == b"\0\0\2\0".ljust(148, b"\0")
    assert "reason 28 (consumer defined), NVMe status 2 (invalid record format)." in str(error)
    assert isinstance(error, rdmapy.ConnectionRejected)


def test_an_admin_queue_of_33_is_nvme_status_4(target):
    error = rejection(target, request=CMRequest(host_sq_size=32))
    assert (error.reason, error.nvme_status) == (reason(28), CMStatus.INVALID_HOST_SQ_SIZE)


@pytest.mark.parametrize(
    ("request_", "granted"),
    [
        (CMRequest(host_rq_size=1024), 32),
        (CMRequest(queue_id=1, controller_id=77), 32),
        pytest.param(b"", 1, marks=pytest.mark.needs("infiniband_cm")),  # which pads it
    ],
    ids=["hrqsize-1024", "no-such-controller", "no-private-data"],
)
def test_the_connection_manager_accepts_what_it_does_not_check(target, request_, granted):
    with nvme.open_queue(target.address, request=request_) as queue:
        assert queue.reply == nvme.CMReply(controller_rq_size=granted)


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({"subsystem": "nqn.2026-12.test:missing"}, (0x4182, 0x10100, "subsystem_nqn")),
        ({"subsystem": CLOSED}, (0x4184, 0x10200, "host_nqn")),
    ],
    ids=["wrong-subsystem", "host-not-allowed"],
)
def test_connect_names_the_nqn_at_fault(target, options, answer):
    assert refusal(nvme.connect, target.address, **options) == answer


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({"controller_id": 5}, (0x4182, 0x10010, "controller_id")),
        ({"record_format": 1}, (0x4180, 0, None)),
        ({"sq_size": 0}, (0x4182, 0x2C, "sq_size")),
    ],
    ids=["cntlid-5", "record-format-1", "sqsize-0"],
)
def test_a_wrong_admin_connect_is_refused(target, admin, options, answer):
    got = refusal(admin.connect, target.subsystem, **options)
    if "sq_size" in options and NEWER_KERNEL:  # 7.3 blames no field
        assert got in (answer, (answer[0], 0, None))
    else:
        assert got == answer


def test_an_io_queue_before_its_admin_queue_is_refused(target):
    with io_queue(target, 77) as queue:
        assert refusal(queue.connect, target.subsystem) == (0x4182, 0x10010, "controller_id")


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({"sq_size": 255}, (0x4182, 0x2C, "sq_size")),
        ({"queue_id": 200}, (0x4182, 0x2A, "queue_id")),
    ],
    ids=["sqsize-255", "qid-200"],
)
def test_a_wrong_io_connect_is_refused(target, enabled, options, answer):
    with io_queue(target, enabled) as queue:
        assert refusal(queue.connect, target.subsystem, **options) == answer


def test_an_admin_sqsize_of_1023_is_checked_only_by_the_older_kernel(target, admin):
    if OLDER_KERNEL:
        assert refusal(admin.connect, target.subsystem, sq_size=1023) == (0x4182, 0x2C, "sq_size")
    else:
        controller_id = admin.connect(target.subsystem, sq_size=1023)
        admin.enable()
        identified = nvme.ControllerInfo.unpack(admin.execute(IDENTIFY, read=4096).data)
        assert identified.controller_id == controller_id


def test_a_queue_id_cannot_be_connected_twice(target, enabled):
    with io_queue(target, enabled) as first, io_queue(target, enabled) as second:
        assert first.connect(target.subsystem) == enabled
        assert refusal(second.connect, target.subsystem) == (0x400C, 0, None)


def test_property_get_before_connect_is_an_invalid_opcode(admin):
    assert refusal(admin.get_property, Property.CAPABILITIES) == (0x4001, 0, None)


def test_a_second_connect_is_an_invalid_opcode(target, admin):
    admin.connect(target.subsystem)
    assert refusal(admin.connect, target.subsystem) == (0x6001, 0, None)


def test_identify_before_enabling_is_a_sequence_error(target, admin):
    admin.connect(target.subsystem)
    assert refusal(admin.execute, IDENTIFY, read=4096) == (0x400C, 0, None)


@pytest.mark.parametrize(
    ("command", "length", "status"),
    [
        (read(1 << 30, 1), 512, 0x6006),
        (read(0, 1, nsid=9), 512, 0x600B),
        (Command(opcode=0x7E, nsid=1), 0, 0x6001),
        (read(0, 8), 512, 0x600F),
    ],
    ids=["past-the-end", "unknown-nsid", "unknown-opcode", "short-sgl"],
)
def test_a_wrong_io_command_is_refused(ctrl, command, length, status):
    assert refusal(ctrl.io_queues[0].execute, command, read=length) == (status, 0, None)


def test_an_unknown_admin_opcode_is_refused(ctrl):
    assert refusal(ctrl.admin.execute, Command(opcode=0x7E)) == (0x6001, 0, None)


def test_a_read_of_twice_the_transfer_limit_succeeds(ctrl):
    ctrl.namespace(1).write(4095, last := os.urandom(512))
    request = ctrl.io_queues[0].execute(read(0, 4096), read=2 << 20)
    assert (request.status, request.result, request.data[-512:]) == (0, 0, last)
