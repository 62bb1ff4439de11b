"""The target's protocol code needs no RDMA: here its link is a few lists."""

import collections
import dataclasses

import pytest

from rdmapy import nvme
from rdmapy.nvme import Command, Completion, InCapsuleSGL, IOOpcode, KeyedSGL, Property, Status
from rdmapy.nvme.target.queue import Queue
from rdmapy.nvme.target.server import Server
from rdmapy.nvme.wire import nvm

HOST = "nqn.2026-12.test:host"


class MemoryLink:
    """The host's memory is one buffer, at address 0."""

    address, stalled, ended = ("192.0.2.1", 4420), False, None

    def __init__(self):
        self.arrived, self.answers, self.memory = collections.deque(), [], bytearray()

    @property
    def capsules(self):
        while self.arrived:
            yield self.arrived.popleft()

    def end(self, reason):
        self.ended, self.stalled = reason, True

    def send(self, data, invalidate):
        self.answers.append(Completion.unpack(data))

    def write(self, data, remote):
        self.memory[: remote[1]] = data

    def transfer(self, remote, fill, then):
        buffer = memoryview(self.memory)[: remote[1]]
        if fill is None or fill(buffer):
            then(buffer)

    def flush(self):
        pass

    wake = flush


def execute(queue, command, data=b"", *, in_capsule=False):
    """The completion, and the host's memory afterwards."""
    link = queue.link
    link.memory = bytearray(data)
    sgl = (InCapsuleSGL if in_capsule else KeyedSGL)(length=len(data))
    link.arrived.append(dataclasses.replace(command, sgl=sgl).pack() + data * in_capsule)
    queue.serve()
    return link.answers.pop(), bytes(link.memory)


def connect(server, target, queue_id, **fields):
    queue = Queue(server, queue_id, 4, MemoryLink())
    data = nvme.ConnectData(subsystem_nqn=target.subsystem, host_nqn=HOST, **fields).pack()
    answer, _ = execute(queue, nvme.ConnectCommand(queue_id=queue_id, sq_size=3).to_command(), data)
    assert answer.status == Status.SUCCESS
    return queue, answer.result


@pytest.fixture
def target():
    target = nvme.Target("192.0.2.1")
    yield target
    target.close()


@pytest.fixture
def queues(target):
    server = Server(target._catalog, target._rules, target._requests, target._commands)
    admin, controller_id = connect(server, target, 0)
    enable = Command(opcode=0x7F, nsid=0, cdw11=Property.CONFIGURATION, cdw12=0x00460001)
    assert execute(admin, enable)[0].status == Status.SUCCESS
    return admin, connect(server, target, 1, controller_id=controller_id)[0]


def test_a_controller_identifies_itself(target, queues):
    _, data = execute(queues[0], Command(opcode=0x06, cdw10=1), bytes(4096))
    assert nvme.ControllerInfo.unpack(data).subsystem_nqn == target.subsystem


@pytest.mark.parametrize(("blocks", "in_capsule"), [(8, True), (8, False), (64, False)])
def test_what_is_written_is_read_back(target, queues, blocks, in_capsule):
    io, data = queues[1], bytes(range(256)) * 2 * blocks
    written, _ = execute(io, nvm.write(1, 5, blocks), data, in_capsule=in_capsule)
    read, found = execute(io, nvm.read(1, 5, blocks), bytes(len(data)))
    assert (written.status, read.status, found) == (Status.SUCCESS, Status.SUCCESS, data)
    target.on(IOOpcode.READ, lba=6).corrupt()
    _, found = execute(io, nvm.read(1, 5, blocks), bytes(len(data)))
    assert found == data[:512] + b"\xff" + data[513:]
    assert target.namespaces[0].read(5, blocks=blocks) == data


def test_a_queue_that_is_full_or_stalled_takes_no_more(target, queues):
    io = queues[1]
    target.on().hold()
    io.link.arrived += [Command(nsid=1, command_id=number).pack() for number in range(6)]
    io.link.stalled = True
    io.serve()
    assert len(io.link.arrived) == 6
    io.link.stalled = False
    io.serve(), io.serve()
    assert (len(io.link.arrived), io.link.answers) == (2, [])
