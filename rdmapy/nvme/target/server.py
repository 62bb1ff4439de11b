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
from rdmapy.errors import RdmaError
from rdmapy.nvme.target.catalog import Catalog, Subsystem
from rdmapy.nvme.target.controller import Controller
from rdmapy.nvme.target.queue import Queue
from rdmapy.nvme.target.records import Entry, SeenRequest
from rdmapy.nvme.target.rules import RuleBook
from rdmapy.nvme.transport.port import Port, QueueRequest
from rdmapy.nvme.wire.cm import ADMIN_QUEUE_DEPTH, CMReject, CMReply, CMRequest, CMStatus
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.opcodes import LogPage

if TYPE_CHECKING:
    from rdmapy.nvme.transport.rdma_link import RdmaLink

_log = logging.getLogger("rdmapy.nvme.target")

_NO_RESOURCES = CMReject(status=CMStatus.NO_RESOURCES).pack()
# How long a queue with no controller keeps its place when another asks for that.
_CONNECT_SECONDS = 5


def _report(rules: RuleBook, server: weakref.ref[Server], error: Exception) -> None:
    """A connection may fail. Anything else is a fault of ours, which the test must hear of."""
    if not isinstance(error, RdmaError):
        rules.record_failure(error)
    elif not rules.closed and (running := server()) and not running.loop.stopping:
        _log.warning("a connection to the target failed: %s", error)


class Server:
    """From one `Target.start` to the next stop.

    Its thread opens and closes all that it needs, since no signal handler interrupts that thread.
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
        self.loop = EventLoop(
            "rdmapy-nvme-target", functools.partial(_report, rules, weakref.ref(self))
        )
        # A host may have its answer before that is recorded, so readers wait for this.
        self.answering = threading.RLock()
        self._requests = requests
        self._links: dict[RdmaLink, Queue] = {}
        self._port_number = 0
        self._start_error: BaseException | None = None
        self._starting = threading.Lock()
        self._starting.acquire()

    def start(self, address: str, port: int) -> int:
        """Returns the port once it listens. This may be repeated."""
        self.loop.start(functools.partial(self._run, address, port))
        with self._starting:
            error, self._start_error = self._start_error, None
        if error is not None:
            raise error
        return self._port_number or port

    def disconnect(self, reason: str) -> None:
        for link in list(self._links):
            link.end(reason)

    def announce_namespace(self, subsystem: Subsystem, nsid: int) -> None:
        self.loop.call_soon(functools.partial(self._announce, subsystem, nsid))

    def announce_discovery(self) -> None:
        self.loop.call_soon(functools.partial(self._announce, self.catalog.discovery, 0))

    def _announce(self, subsystem: Subsystem, nsid: int) -> None:
        for controller in self.controllers.values():
            if controller.subsystem is not subsystem:
                continue
            if nsid:
                controller.changed_namespaces.add(nsid)
            controller.announce(LogPage.CHANGED_NAMESPACES if nsid else LogPage.DISCOVERY)

    def _run(self, address: str, number: int) -> None:
        try:
            if self.loop.stopping:
                return
            port = Port(address, number, self.catalog.path_options, self.loop, self._take_requests)
            self._port_number = port.number
        except BaseException as error:
            self._start_error = error
            self.loop.stop()
            return
        finally:
            self._starting.release()
        try:
            port.wake()
            self.loop.run()
        except BaseException as error:
            self.rules.record_failure(error)
        finally:
            self.loop.stop()
            port.close()
            for link in list(self._links):
                link.close()

    def _take_requests(self, port: Port) -> None:
        try:
            request = None if self.loop.stopping else port.next_request()
        except RdmaError as error:
            if not self.loop.stopping:
                self.rules.record_failure(error)
            self.loop.stop()
            return
        if request is not None:
            port.wake()  # for the next one, whatever becomes of this
            with contextlib.closing(request):
                self._answer(request)

    def _answer(self, request: QueueRequest) -> None:
        data = request.private_data
        asked = CMRequest.unpack(data.ljust(CMRequest.SIZE, b"\0"))
        seen = SeenRequest(
            request=asked, private_data=data, peer=request.peer, time=time.monotonic()
        )
        rejection = self.rules.rejection_for(seen)
        if rejection is None and (status := self._fault_of(request, asked)):
            rejection = CMReject(status=status).pack()
        with self.answering:
            try:
                if rejection is None:
                    self._accept(request, asked.queue_id, asked.host_sq_size + 1)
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
        if self.connections < self.catalog.limits.max_connections:
            return True
        overdue = time.monotonic() - _CONNECT_SECONDS
        for link, queue in self._links.items():
            if queue.controller is None and queue.last_connect <= overdue and link.ended is None:
                link.end(f"it sent no Connect for {_CONNECT_SECONDS} s, and its place was needed")
                link.close()  # now, since its memory may be needed too
                return True
        return False

    @property
    def connections(self) -> int:
        return sum(link.ended is None for link in list(self._links))

    def _accept(self, request: QueueRequest, queue_id: int, depth: int) -> None:
        reply = CMReply(controller_rq_size=depth).pack()
        capsule_size = Command.SIZE + self.catalog.limits.inline_size
        link = request.accept(reply, depth, capsule_size, _NO_RESOURCES)
        queue = Queue(self, queue_id, depth, link)

        def forget() -> None:
            del self._links[link]
            queue.close()

        self._links[link] = queue
        link.start(queue.serve, forget)
