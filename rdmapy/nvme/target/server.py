"""The target's thread: it listens, answers requests for connections, and runs the event loop."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import logging
import threading
import time
import weakref
from typing import TYPE_CHECKING

from rdmapy._base.event_loop import EventLoop
from rdmapy._base.waiting import Signal
from rdmapy.errors import RdmaError
from rdmapy.nvme.target.background import Background
from rdmapy.nvme.target.catalog import Catalog
from rdmapy.nvme.target.controller import Controller
from rdmapy.nvme.target.ports import Port
from rdmapy.nvme.target.queue import Queue
from rdmapy.nvme.target.records import Entry, SeenRequest
from rdmapy.nvme.target.rules import RuleBook
from rdmapy.nvme.target.task import Task
from rdmapy.nvme.transport.port import Port as Listener
from rdmapy.nvme.transport.port import QueueRequest
from rdmapy.nvme.wire.cm import ADMIN_QUEUE_DEPTH, CMReject, CMReply, CMRequest, CMStatus
from rdmapy.nvme.wire.command import Command

if TYPE_CHECKING:
    from rdmapy.nvme.transport.rdma_link import RdmaLink

_log = logging.getLogger("rdmapy.nvme.target")

_NO_RESOURCES = CMReject(status=CMStatus.NO_RESOURCES).pack()
# How long a queue that has not logged in keeps its place when another asks for that.
_CONNECT_SECONDS = 5
_MOST_LATE_WRITES = 256


def _report(rules: RuleBook, server: weakref.ref[Server], error: Exception) -> None:
    """A connection may fail. Anything else is a fault of ours, which the test must hear of."""
    if not isinstance(error, RdmaError):
        rules.record_failure(error)
    elif not rules.closed and (running := server()) and not running.loop.stopping:
        _log.warning("a connection to the target failed: %s", error)


class Server:
    """From one `Target.start` to the next stop.

    Its thread opens and closes all that it needs, since no signal handler interrupts that thread.

    Attributes:
        late_writes: those that a rule still blocks after their connection has ended, oldest first.
        progress: notified when it has done an errand, and when it has finished.
    """

    def __init__(
        self,
        catalog: Catalog,
        rules: RuleBook,
        requests: collections.deque[SeenRequest],
        commands: collections.deque[Entry],
    ) -> None:
        self.catalog, self.rules, self.commands = catalog, rules, commands
        self.controllers: dict[tuple[str, int], Controller] = {}
        self.listeners: dict[Port, Listener] = {}
        self.late_writes: dict[Task, None] = {}
        self.progress = Signal()
        self.loop = EventLoop(
            "rdmapy-nvme-target", functools.partial(_report, rules, weakref.ref(self))
        )
        self.background = Background(self.loop)
        # A host may have its answer before that is recorded, so readers wait for this.
        self.answering = threading.RLock()
        self._requests = requests
        self._links: dict[RdmaLink, Queue] = {}
        self._begun = self._finished = False
        self._start_error: BaseException | None = None
        self._starting = threading.Lock()
        self._starting.acquire()

    def start(self) -> None:
        """Returns once it listens. This may be repeated."""
        self.loop.start(self._run)
        with self._starting:
            error, self._start_error = self._start_error, None
        if error is not None:
            raise error

    @property
    def running(self) -> bool:
        """Whether its thread does, or will do, what it is told."""
        return not self._finished and (self._begun or not self.loop.stopping)

    def links(self, port: Port | None = None) -> list[RdmaLink]:
        """Those that work: of one port, or of all."""
        found = self._links.copy().items()
        return [link for link, queue in found if link.ended is None and port in (None, queue.port)]

    def queues(self) -> list[Queue]:
        """Also those that have ended and are not closed yet. Only for its own thread."""
        return list(self._links.values())

    def disconnect(self, reason: str, port: Port | None = None) -> None:
        for link in self.links(port):
            link.end(reason)

    def update_port(self, port: Port) -> None:
        """Listen or stop, as `port.up` says."""
        if port.up == (port in self.listeners):
            return
        if port.up:
            try:
                self._listen(port)
            except Exception:
                port.up = False
                raise
        else:
            self.listeners.pop(port).close()
            self.disconnect("its port was stopped", port)
        self.catalog.announce_discovery()

    def cut_power(self) -> None:
        self.disconnect("its power was cut")
        for queue in self._links.values():
            for task in list(queue.parked.values()):
                queue.take_back(task)
        self._drop_late_writes()

    def _drop_late_writes(self) -> None:
        for task in list(self.late_writes):
            task.queue.take_back(task)

    def keep_late_write(self, task: Task) -> None:
        self.late_writes[task] = None
        if len(self.late_writes) > _MOST_LATE_WRITES:
            oldest = next(iter(self.late_writes))
            oldest.queue.take_back(oldest)

    def _listen(self, port: Port) -> None:
        take = functools.partial(self._take_requests, port)
        listener = Listener(port.address, port.number, self.catalog.path_options, self.loop, take)
        self.listeners[port], port.number = listener, listener.number
        port.address, port.numeric_address = listener.name, listener.host
        listener.wake()

    def _run(self) -> None:
        self._begun = True
        try:
            if self._open():
                self.loop.run()
        except BaseException as error:
            self.rules.record_failure(error)
        finally:
            self._close()

    def _open(self) -> bool:
        try:
            for port in self.catalog.ports[:]:
                if port.up and not self.loop.stopping:
                    self._listen(port)
        except BaseException as error:
            self._start_error = error
            self._close()  # first, so that whoever hears of it can listen there
            return False
        finally:
            self._starting.release()
        return True

    def _close(self) -> None:
        try:
            self.loop.stop()
            while self.listeners:
                self.listeners.popitem()[1].close()
            for link in list(self._links):
                link.close()
            self._drop_late_writes()
        finally:
            self._finished = True
            self.progress.notify()

    def _take_requests(self, port: Port, listener: Listener) -> None:
        if self.loop.stopping or self.listeners.get(port) is not listener:
            return
        try:
            request = listener.next_request()
        except RdmaError as error:
            if not self.loop.stopping:
                self.rules.record_failure(error)
            self.loop.stop()
            return
        if request is not None:
            listener.wake()  # for the next one, whatever becomes of this
            with contextlib.closing(request):
                self._answer(port, request)

    def _answer(self, port: Port, request: QueueRequest) -> None:
        data = request.private_data
        asked = CMRequest.unpack(data.ljust(CMRequest.SIZE, b"\0"))
        seen = SeenRequest(
            request=asked,
            private_data=data,
            peer=request.peer,
            time=time.monotonic(),
            port_id=port.id,
        )
        rejection = self.rules.rejection_for(seen)
        if rejection is None and (status := self._fault_of(request, asked)):
            rejection = CMReject(status=status).pack()
        with self.answering:
            try:
                if rejection is None:
                    self._accept(port, request, asked.queue_id, asked.host_sq_size + 1)
                else:
                    request.reject(rejection)
            except BaseException:
                rejection = _NO_RESOURCES if rejection is None else rejection
                raise
            finally:
                self._requests.append(dataclasses.replace(seen, rejected_with=rejection))

    def _fault_of(self, request: QueueRequest, asked: CMRequest) -> CMStatus | None:
        limits = self.catalog.limits
        depth = limits.max_queue_depth if asked.queue_id else ADMIN_QUEUE_DEPTH
        faults = {
            CMStatus.INVALID_LENGTH: len(request.private_data) < CMRequest.SIZE,
            CMStatus.INVALID_RECORD_FORMAT: asked.record_format != 0,
            CMStatus.INVALID_QUEUE_ID: asked.queue_id > limits.max_io_queues,
            CMStatus.INVALID_HOST_SQ_SIZE: not 0 < asked.host_sq_size < depth,
            CMStatus.INVALID_HOST_RQ_SIZE: asked.host_rq_size < asked.host_sq_size,
            CMStatus.INVALID_IRD: not request.allows_reads,
        }
        fault = next((status for status, found in faults.items() if found), None)
        return fault or (None if self._make_room() else CMStatus.NO_RESOURCES)

    def _make_room(self) -> bool:
        if len(self.links()) < self.catalog.limits.max_connections:
            return True
        overdue = time.monotonic() - _CONNECT_SECONDS
        for link, queue in self._links.items():
            idle = queue.controller is None or queue.locked
            if idle and queue.last_connect <= overdue and link.ended is None:
                link.end(
                    f"it had not logged in after {_CONNECT_SECONDS} s, and its place was needed"
                )
                link.close()  # now, since its memory may be needed too
                return True
        return False

    def _accept(self, port: Port, request: QueueRequest, queue_id: int, depth: int) -> None:
        reply = CMReply(controller_rq_size=depth).pack()
        capsule_size = Command.SIZE + self.catalog.limits.inline_size
        self.adopt(port, queue_id, depth, request.accept(reply, depth, capsule_size, _NO_RESOURCES))

    def adopt(self, port: Port, queue_id: int, depth: int, link: RdmaLink) -> None:
        """Serve a connection as a queue."""
        queue = Queue(self, port, queue_id, depth, link)

        def forget() -> None:
            del self._links[link]
            queue.close()

        self._links[link] = queue
        link.start(queue.serve, forget)
