"""A host's bad input gets the specification's status, and harms no other connection."""

import dataclasses
import random
import time
import uuid

import pytest

import rdmapy
from rdmapy import nvme
from rdmapy.nvme import CMStatus, Command, InCapsuleSGL, KeyedSGL, Property, Status
from tests.support.nvme_target import connect, open_queue
from tests.support.processes import wait_until

HOST = "nqn.2026-12.test:host"
BLOCKS = 8192
DATA = bytes(range(256)) * 2


@pytest.fixture(scope="module")
def bystander(rdma_address):
    with nvme.Target(rdma_address, 0, size=BLOCKS * 512, max_io_queues=4) as target:
        target.add_subsystem("nqn.2026-12.test:closed", allowed_hosts=[])
        target.add_subsystem("nqn.2026-12.test:own")
        target.add_namespace(size=512, subsystem="nqn.2026-12.test:own").write(0, DATA)
        with connect(target, subsystem="nqn.2026-12.test:own") as controller:
            yield target, controller.namespace(1)


@pytest.fixture
def target(bystander):
    target, disk = bystander
    yield target
    assert disk.read(0) == DATA


@pytest.fixture(scope="module")
def controller(bystander):
    with connect(bystander[0], host_nqn=HOST) as controller:
        yield controller


def refusal(step, *arguments, **options):
    with pytest.raises(nvme.CommandError) as caught:
        step(*arguments, **options)
    assert caught.value.do_not_retry
    error = caught.value
    return (error.status, error.field) if error.field else error.status


def wrong_answers(queue, cases):
    answers = {
        name: (queue.execute(command, check=False, **options).status, status)
        for name, (command, options, status) in cases.items()
    }
    return {name: got for name, (got, expected) in answers.items() if got != expected}


def test_a_bad_request_is_rejected_with_its_status(target):
    for fields, status in [
        ({"record_format": 1}, CMStatus.INVALID_RECORD_FORMAT),
        ({"queue_id": 5}, CMStatus.INVALID_QUEUE_ID),
        ({"host_sq_size": 0}, CMStatus.INVALID_HOST_SQ_SIZE),
        ({"host_sq_size": 32, "host_rq_size": 33}, CMStatus.INVALID_HOST_SQ_SIZE),
        ({"queue_id": 1, "host_sq_size": 128}, CMStatus.INVALID_HOST_SQ_SIZE),
        ({"host_rq_size": 0}, CMStatus.INVALID_HOST_RQ_SIZE),
    ]:
        with pytest.raises(nvme.ConnectRejected) as caught:
            open_queue(target, depth=1, **fields)
        assert caught.value.nvme_status == status, fields


def test_a_bad_admin_connect_names_the_field_and_may_be_tried_again(target):
    invalid, nqn = Status.CONNECT_INVALID_PARAMETERS, target.subsystem
    identify = Command(opcode=0x06, cdw10=1)
    with open_queue(target) as queue:
        assert refusal(queue.get_property, Property.STATUS) == Status.COMMAND_SEQUENCE_ERROR
        assert refusal(queue.execute, identify, read=4096) == Status.COMMAND_SEQUENCE_ERROR
        for options, answer in [
            ({"record_format": 1}, Status.CONNECT_INCOMPATIBLE_FORMAT),
            ({"queue_id": 1}, (invalid, "queue_id")),
            ({"sq_size": 0}, (invalid, "sq_size")),
            ({"sq_size": 4}, (invalid, "sq_size")),
            ({"controller_id": 5}, (invalid, "controller_id")),
            ({"host_nqn": "two\nlines"}, (invalid, "host_nqn")),
        ]:
            assert refusal(queue.connect, nqn, **options) == answer, options
        assert refusal(queue.connect, "nqn.2026-12.test:missing") == (invalid, "subsystem_nqn")
        denied = refusal(queue.connect, "nqn.2026-12.test:closed", host_nqn=HOST)
        assert denied == (Status.CONNECT_INVALID_HOST, "host_nqn")
        assert target.commands[-1].host_nqn == HOST
        command, data = nvme.ConnectCommand(sq_size=3).to_command(), bytes(1024)
        assert refusal(queue.execute, command, write=data[1:]) == Status.INVALID_SGL_LENGTH
        in_capsule = refusal(queue.execute, command, write=data, in_capsule=True)
        assert in_capsule == Status.INVALID_SGL_OFFSET

        queue.connect(nqn)
        assert refusal(queue.connect, nqn) == Status.COMMAND_SEQUENCE_ERROR
        assert refusal(queue.execute, identify, read=4096) == Status.COMMAND_SEQUENCE_ERROR
        with pytest.raises(rdmapy.ProtocolError, match="fatal"):
            queue.enable(configuration=0x00460081)  # pages of 8 KiB
        queue.set_property(Property.CONFIGURATION, 0)
        queue.enable()
        assert len(queue.execute(identify, read=4096).data) == 4096


def test_an_io_queue_joins_only_its_own_controller_and_only_once(target, controller):
    invalid, nqn = Status.CONNECT_INVALID_PARAMETERS, target.subsystem
    own = {"host_nqn": HOST, "controller_id": controller.info.controller_id}
    with open_queue(target, queue_id=1) as queue:
        for options, answer in [
            ({"controller_id": 777}, (invalid, "controller_id")),
            ({"host_nqn": "nqn.2026-12.test:other"}, (invalid, "host_nqn")),
            ({"host_id": uuid.UUID(int=5)}, (invalid, "host_id")),
            ({}, Status.COMMAND_SEQUENCE_ERROR),
        ]:
            assert refusal(queue.connect, nqn, **own | options) == answer, options
    with open_queue(target, queue_id=2) as queue:  # it was granted one
        assert refusal(queue.connect, nqn, **own) == (invalid, "queue_id")
    controller.namespace(1).flush()


def test_bad_admin_commands(target, controller):
    def fabrics(kind, **fields):
        return Command(opcode=0x7F, nsid=kind, **fields)

    def log(page, dwords=1, **fields):
        return Command(opcode=0x02, cdw10=dwords - 1 << 16 | page, **fields)

    page, word, field = {"read": 4096}, {"read": 4}, Status.INVALID_FIELD
    cases = {
        "opcode": (Command(opcode=0xC3), {}, Status.INVALID_OPCODE),
        "create queue": (Command(opcode=0x01), {}, Status.INVALID_OPCODE),
        "fabrics type": (fabrics(0x55), {}, Status.INVALID_OPCODE),
        "PRP": (Command(opcode=0x18, flags=0), {}, field),
        "property": (fabrics(4, cdw11=0x1000), {}, field),
        "property size": (fabrics(4, cdw10=0, cdw11=0), {}, field),
        "read-only property": (fabrics(0, cdw11=0x1C), {}, field),
        "CNS": (Command(opcode=0x06, cdw10=0x7E), page, field),
        "namespace 0": (Command(opcode=0x06), page, Status.INVALID_NAMESPACE),
        "short identify": (Command(opcode=0x06, cdw10=1), word, Status.INVALID_SGL_LENGTH),
        "log": (log(0x55), word, Status.INVALID_LOG_PAGE),
        "discovery log": (log(0x70), word, Status.INVALID_LOG_PAGE),
        "log of 16 GiB": (log(2, 0x10000, cdw11=0xFFFF), word, field),
        "log offset": (log(2, cdw13=1), word, field),
        "odd log offset": (log(2, cdw12=2), word, field),
        "feature": (Command(opcode=0x0A, cdw10=0x55), {}, field),
        "saved feature": (Command(opcode=0x09, cdw10=1 << 31 | 6), {}, Status.FEATURE_NOT_SAVEABLE),
        "65536 queues": (Command(opcode=0x09, cdw10=7, cdw11=0xFFFF), {}, field),
        "queues too late": (Command(opcode=0x09, cdw10=7), {}, Status.COMMAND_SEQUENCE_ERROR),
    }
    assert wrong_answers(controller.admin, cases) == {}


def test_bad_io_commands(target, controller):
    read, write = Command(opcode=0x02, nsid=1), Command(opcode=0x01, nsid=1)
    but, block, capsule = dataclasses.replace, {"read": 512}, {"write": DATA, "in_capsule": True}
    beyond, length = Status.LBA_OUT_OF_RANGE, Status.INVALID_SGL_LENGTH
    offset, field = Status.INVALID_SGL_OFFSET, Status.INVALID_FIELD
    far_range = bytes(4) + (2).to_bytes(4, "little") + (BLOCKS - 1).to_bytes(8, "little")
    cases = {
        "opcode": (but(read, opcode=0x7E), {}, Status.INVALID_OPCODE),
        "property": (Command(opcode=0x7F, nsid=4, cdw11=0x1C), {}, Status.INVALID_OPCODE),
        "fused both ways": (but(read, flags=0x43), block, field),
        "namespace": (but(read, nsid=2), block, Status.INVALID_NAMESPACE),
        "all namespaces": (but(read, nsid=0xFFFFFFFF), block, Status.INVALID_NAMESPACE),
        "flush of all": (Command(opcode=0, nsid=0xFFFFFFFF), {}, Status.SUCCESS),
        "last block": (but(read, cdw10=BLOCKS - 1), block, Status.SUCCESS),
        "past the end": (but(read, cdw10=BLOCKS), block, beyond),
        "over the end": (but(write, cdw10=BLOCKS - 1, cdw12=1), {"write": DATA * 2}, beyond),
        "wrapping": (but(read, cdw10=0xFFFFFFFF, cdw11=0xFFFFFFFF, cdw12=1), block, beyond),
        "zeroes": (Command(opcode=0x08, nsid=1, cdw12=0xFFFF), {}, beyond),
        "deallocate": (Command(opcode=0x09, nsid=1, cdw11=4), {"write": far_range}, beyond),
        "ranges": (Command(opcode=0x09, nsid=1, cdw10=1), {"write": far_range}, length),
        "short SGL": (read, {"read": 511}, length),
        "long SGL": (write, {"write": DATA * 2}, length),
        "no SGL": (read, {}, length),
        "wrapping SGL": (but(read, sgl=KeyedSGL(address=2**64 - 1, length=512)), {}, length),
        "too long": (but(read, cdw12=4095, sgl=KeyedSGL(length=2 << 20)), {}, field),
        "SGL type": (but(read, sgl=KeyedSGL(length=512, type=0x20)), {}, Status.INVALID_SGL_TYPE),
        "read in capsule": (but(read, sgl=InCapsuleSGL(length=512)), {}, field),
        "missing data": (but(write, sgl=InCapsuleSGL(length=512)), {}, offset),
        "offset": (but(write, sgl=InCapsuleSGL(offset=2**64 - 1, length=512)), capsule, offset),
        "capsule length": (but(write, sgl=InCapsuleSGL(length=16)), capsule, length),
    }
    assert wrong_answers(controller.io_queues[0], cases) == {}
    assert target.namespaces[0].read(0) == target.namespaces[0].read(BLOCKS - 1) == bytes(512)
    newest = controller.error_log()[0]
    assert (newest.queue_id, newest.status) == (1, length)


def test_an_id_that_is_in_use_is_a_conflict(target, controller):
    flush, queue = Command(opcode=0, nsid=1, command_id=4000), controller.io_queues[0]
    with target.on(nvme.IOOpcode.FLUSH).hold():
        first, second = queue.submit(flush), queue.submit(flush)
        assert first.wait(check=False).status == Status.COMMAND_ID_CONFLICT  # the first answer
    assert second.wait().status == Status.SUCCESS


def test_random_commands_all_get_an_answer(target):
    generator = random.Random(8)

    def dword():
        return generator.choice([0, 1, 2, 7, 0xFFFF, 0xFFFFFFFF, generator.getrandbits(32)])

    with connect(target) as controller:
        for queue in (controller.io_queues[0], controller.admin):
            for _ in range(60):
                opcode = generator.choice([0, 1, 2, 5, 6, 8, 9, 0xA, 0x7F])
                fields = {f"cdw{number}": dword() for number in range(10, 14)}
                sgl = generator.choice([KeyedSGL(), InCapsuleSGL(offset=dword(), length=dword())])
                command = Command(opcode=opcode, nsid=generator.choice([1, 4, dword()]), **fields)
                request = queue.execute(dataclasses.replace(command, sgl=sgl), check=False)
                assert request.status not in (None, Status.INTERNAL_ERROR)


@pytest.mark.parametrize(
    "capsule",
    [
        bytes(63),
        bytes(64 + 4096 + 1),
        dataclasses.replace(
            nvme.ConnectCommand().to_command(), sgl=KeyedSGL(address=4096, length=1024, rkey=1)
        ).pack(),
    ],
    ids=["short", "long", "wrong key"],
)
def test_what_the_transport_cannot_carry_ends_only_that_connection(target, controller, capsule):
    with open_queue(target) as queue, pytest.raises(rdmapy.Disconnected):
        queue.submit_capsule(capsule).wait()
    wait_until(lambda: target.connections == 4)
    assert controller.namespace_ids() == [1]


@pytest.mark.needs("receiver_not_ready")
def test_a_host_that_overruns_its_queue_is_held_back_and_answered(target):
    with open_queue(target, depth=32) as queue:
        queue.connect(target.subsystem)
        status = Command(opcode=0x7F, nsid=4, cdw11=Property.STATUS)
        requests = [queue.submit(status) for _ in range(32)]
        heads = [request.wait().completion.sq_head for request in requests]
    assert heads == [(2 + number) % 4 for number in range(32)]


@pytest.mark.needs("receiver_not_ready")
def test_a_host_that_reads_no_completions_is_held_back_and_loses_none(target, controller):
    count, request = 140, nvme.CMRequest(host_rq_size=32, host_sq_size=31).pack()
    where, before = (target.address, target.port), time.monotonic()

    def taken():
        return sum(seen.time > before and not seen.controller_id for seen in target.commands)

    with rdmapy.connect(*where, private_data=request, recv_depth=32, timeout=20) as connection:
        for number in range(count):
            connection.send(Command(command_id=number).pack(), timeout=20)
        assert controller.namespace_ids() == [1]
        assert taken() < count
        answers = [nvme.Completion.unpack(connection.recv(timeout=20)) for _ in range(count)]
    assert [answer.command_id for answer in answers] == list(range(count))
