"""A host for the target's protocol code, which needs no RDMA: here a link is a few lists.

The target's own thread runs, with its timers, but none of its ports listens.
"""

import collections
import contextlib
import dataclasses
import itertools
import threading
import uuid

from rdmapy import nvme
from rdmapy._base.core import core_of
from rdmapy.nvme import Command, Completion, InCapsuleSGL, KeyedSGL, Property, Status
from rdmapy.nvme.wire import admin, nvm

HOST = "nqn.2026-12.test:host"
PATIENCE = 30


@contextlib.contextmanager
def running(*, ports=1, **options):
    target = nvme.Target("192.0.2.1", **options)
    try:
        for _ in range(ports - 1):
            target.add_port()
        for port in target.ports:
            port.stop()
        target.start()
        yield target
    finally:
        target.close()


def on_its_thread(target, errand):
    assert core_of(target).runner.ask(errand)


class MemoryLink:
    """The host's memory is a buffer for each key. While `paused`, transfers wait."""

    address, stalled, ended, paused = ("192.0.2.1", 4420), False, None, False

    def __init__(self, loop):
        self.arrived, self.answers, self.memory = collections.deque(), {}, {}
        self.loop, self.news, self.transfers = loop, threading.Condition(), []

    @property
    def capsules(self):
        while self.arrived:
            yield self.arrived.popleft()

    def start(self, serve, on_close):
        self.serve, self.closers = serve, [on_close]

    def end(self, reason):
        self.ended, self.stalled = self.ended or reason, True
        self.loop.call_soon(self.close)

    def close(self):
        self.ended, self.stalled = self.ended or "closed", True
        while self.closers:
            self.closers.pop()()

    def send(self, data, invalidate):
        assert self.ended is None
        answer = Completion.unpack(data)
        with self.news:
            self.answers[answer.command_id] = answer
            self.news.notify_all()

    def write(self, data, remote):
        self.memory[remote[2]][:] = data

    def transfer(self, remote, fill, then):
        buffer = memoryview(self.memory[remote[2]])
        if self.paused:
            self.transfers.append((remote, fill, then))
        elif fill is None or fill(buffer):
            then(buffer)

    def resume(self):
        self.paused = False
        while self.transfers:
            self.transfer(*self.transfers.pop(0))

    def flush(self):
        pass

    def wake(self):
        self.loop.call_soon(self.serve)


class Queue:
    def __init__(self, target, queue_id, port, depth=8):
        def adopt(server):
            self.link = MemoryLink(server.loop)
            server.adopt(core_of(port), queue_id, depth, self.link)

        self.target, self.id, self.depth, self.ids = target, queue_id, depth, itertools.count()
        on_its_thread(target, adopt)

    def submit(self, command, data=b"", *, read=0, in_capsule=False):
        """Returns the command's id, once the target has taken it up if it can."""
        number, length = next(self.ids) & 0xFFFF, len(data) or read
        self.link.memory[number] = bytearray(data or read)
        sgl = InCapsuleSGL(length=length) if in_capsule else KeyedSGL(length=length, rkey=number)
        capsule = dataclasses.replace(command, sgl=sgl, command_id=number).pack()
        self.link.arrived.append(capsule + data * in_capsule)
        on_its_thread(self.target, lambda server: self.link.serve())
        return number

    def answered(self, number):
        core_of(self.target).runner.catch_up()
        return number in self.link.answers

    def wait(self, number):
        with self.link.news:
            assert self.link.news.wait_for(lambda: number in self.link.answers, PATIENCE)
        return self.link.answers[number]

    def execute(self, command, data=b"", **options):
        return self.wait(self.submit(command, data, **options))

    def status(self, command, data=b"", **options):
        return self.execute(command, data, **options).status

    def fetch(self, command, length):
        number = self.submit(command, read=length)
        assert self.wait(number).status == Status.SUCCESS
        return bytes(self.link.memory.pop(number))

    def connect(self, **fields):
        command = nvme.ConnectCommand(queue_id=self.id, sq_size=self.depth - 1).to_command()
        return self.execute(command, nvme.ConnectData(**fields).pack())


ENABLE = Command(opcode=0x7F, nsid=0, cdw11=Property.CONFIGURATION, cdw12=0x00460001)


class Host:
    """An enabled controller with every notice on, and one I/O queue. `login` gets each queue."""

    def __init__(self, target, *, port=0, number=1, subsystem=None, login=None):
        self.target, self.port, self.login = target, target.ports[port], login
        self.id = uuid.UUID(int=number)
        subsystem = subsystem or target.subsystem
        self.names = {"subsystem_nqn": subsystem, "host_nqn": HOST, "host_id": self.id}
        self.controller_id = 0xFFFF
        self.admin = self.open_queue(0)
        assert self.admin.status(ENABLE) == Status.SUCCESS
        notices = admin.set_features(nvme.Feature.ASYNC_EVENT_CONFIGURATION, 0xFFFF_FFFF)
        assert self.admin.status(notices) == Status.SUCCESS
        self.request = self.admin.submit(admin.async_event_request())
        self.io = None if subsystem == nvme.DISCOVERY_NQN else self.open_queue(1)

    def open_queue(self, queue_id):
        queue = Queue(self.target, queue_id, self.port)
        answer = queue.connect(**self.names, controller_id=self.controller_id)
        assert answer.status == Status.SUCCESS
        self.controller_id = answer.result & 0xFFFF
        if self.login:
            self.login(queue)
        return queue

    def event(self):
        """The one that has been reported, if any."""
        if not self.admin.answered(self.request):
            return None
        answer = self.admin.wait(self.request)
        self.request = self.admin.submit(admin.async_event_request())
        return nvme.AsyncEvent.from_int(answer.result)

    def log(self, page, length=4096, **options):
        return self.admin.fetch(admin.get_log_page(page, length, **options), length)

    def identify(self, kind, **options):
        return self.admin.fetch(admin.identify(kind, **options), 4096)

    def info(self):
        return nvme.ControllerInfo.unpack(self.identify(1))

    def namespace_info(self, nsid=1):
        return nvme.NamespaceInfo.unpack(self.identify(0, nsid=nsid))

    def write(self, lba, data, *, nsid=1, **options):
        return self.io.status(nvm.write(nsid, lba, len(data) // 512, **options), data)

    def try_read(self, lba=0, *, nsid=1):
        return self.io.status(nvm.read(nsid, lba, 1), read=512)

    def read(self, lba, blocks=1, *, nsid=1):
        return self.io.fetch(nvm.read(nsid, lba, blocks), blocks * 512)
