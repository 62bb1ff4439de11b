"""The target's thread: it answers requests for connections, serves the queues and keeps time."""

from __future__ import annotations

import collections
import dataclasses
import functools
import heapq
import itertools
import logging
import os
import select
import signal
import threading
import time
from collections.abc import Callable

from rdmapy._base.core import core_of
from rdmapy._base.service import Timer
from rdmapy._base.waiting import Waker
from rdmapy.cm.listener import Listener
from rdmapy.cm.request import ConnectRequest
from rdmapy.errors import RdmaError
from rdmapy.nvme.target.catalog import Catalog, Subsystem
from rdmapy.nvme.target.controller import Controller
from rdmapy.nvme.target.queue import Queue, queue_sizes
from rdmapy.nvme.target.records import Entry, SeenRequest
from rdmapy.nvme.target.rules import RuleBook
from rdmapy.nvme.wire.cm import ADMIN_QUEUE_DEPTH, CMReject, CMReply, CMRequest, CMStatus
from rdmapy.nvme.wire.opcodes import LogPage

_log = logging.getLogger("rdmapy.nvme.target")

_NO_RESOURCES = CMReject(status=CMStatus.NO_RESOURCES).pack()
_LONGEST_SLEEP = 3600


class Server:
    """From one `Target.start` to the next stop. Only its own thread may use `call_later`."""

    def __init__(
        self,
        listener: Listener,
        catalog: Catalog,
        rules: RuleBook,
        requests: collections.deque[SeenRequest],
        commands: collections.deque[Entry],
    ) -> None:
        self.catalog, self.rules, self.commands = catalog, rules, commands
        self.controllers: dict[tuple[str, int], Controller] = {}
        self.queues: dict[int, Queue] = {}  # by the descriptor of their completion channel
        self.stopping = False
        # A host may have its answer before that is recorded, so readers wait for this.
        self.answering = threading.RLock()
        self.thread = threading.Thread(target=self._run, name="rdmapy-nvme-target", daemon=True)
        self._listener, self._requests = listener, requests
        self._busy: dict[Queue, None] = {}
        self._calls: collections.deque[Callable[[], object]] = collections.deque()
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._alarm = Waker()
        self._epoll = select.epoll()
        self._epoll.register(self._alarm.fd, select.EPOLLIN)
        core_of(listener).sleepers.append(self._alarm)

    def call_soon(self, callback: Callable[[], object]) -> None:
        self._calls.append(callback)
        self._alarm.wake()

    def stop(self) -> None:
        """Does not wait."""
        self.stopping = True
        self._alarm.wake()

    def disconnect(self, reason: str) -> None:
        for queue in list(self.queues.values()):
            queue.session.end(reason)

    def announce_namespace(self, subsystem: Subsystem, nsid: int) -> None:
        self.call_soon(functools.partial(self._announce, subsystem, nsid))

    def announce_discovery(self) -> None:
        self.call_soon(functools.partial(self._announce, self.catalog.discovery, 0))

    def _announce(self, subsystem: Subsystem, nsid: int) -> None:
        for controller in self.controllers.values():
            if controller.subsystem is not subsystem:
                continue
            if nsid:
                controller.changed_namespaces.add(nsid)
            controller.announce(LogPage.CHANGED_NAMESPACES if nsid else LogPage.DISCOVERY)

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), timer))
        return timer

    def _run(self) -> None:
        # Ctrl-C must interrupt the main thread's sleep, not this one.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGALRM})
        try:
            self._take_requests()
            while not self.stopping:
                self._turn()
        except BaseException as error:  # such as the listener's, when its device is removed
            if not self.stopping:
                self.rules.record_failure(error)
        finally:
            self.stopping = True
            self._listener.close()
            for descriptor in list(self.queues):
                self._close_queue(descriptor)
            self._epoll.close()
            self._calls.clear()
            self._timers.clear()

    def _turn(self) -> None:
        busy, timers = self._busy, self._timers
        timeout: float = 0 if busy else _LONGEST_SLEEP
        if timers and not busy:
            timeout = min(max(timers[0][0] - time.monotonic(), 0), timeout)
        events = self._epoll.poll(timeout)
        # Taken now, so that a command that came in time is read before its timer fires.
        now = time.monotonic()
        woken = False
        for descriptor, _ in events:
            if queue := self.queues.get(descriptor):
                queue.session.tracker.on_readable()
                busy[queue] = None
            else:
                woken = True
        for queue in list(busy):
            if not self._serve(queue):
                del busy[queue]
        if woken:
            os.eventfd_read(self._alarm.fd)
            while self._calls:
                self._call(self._calls.popleft())
            self._take_requests()
        while timers and timers[0][0] <= now:
            if callback := heapq.heappop(timers)[2].callback:
                self._call(callback)

    def _serve(self, queue: Queue) -> bool:
        try:
            return queue.serve()
        except Exception as error:
            self._report(error)
            queue.session.end(str(error))
            return False

    def _call(self, callback: Callable[[], object]) -> None:
        try:
            callback()
        except Exception as error:
            self._report(error)
        # It may have freed a task that a command waits for, which raises no event.
        self._busy.update(dict.fromkeys(self.queues.values()))

    def _report(self, error: Exception) -> None:
        """A connection may fail. Anything else is a fault of ours, which the test must hear of."""
        if not isinstance(error, RdmaError):
            self.rules.record_failure(error)
        elif not self.stopping:
            _log.warning("a connection to the target failed: %s", error)

    def _take_requests(self) -> None:
        while not self.stopping and (request := core_of(self._listener).next_request()):
            with request:
                self._call(functools.partial(self._answer, request))

    def _answer(self, request: ConnectRequest) -> None:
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

    def _fault_of(self, request: ConnectRequest, asked: CMRequest) -> CMStatus | None:
        limits = self.catalog.limits
        depth = limits.max_queue_depth if asked.queue_id else ADMIN_QUEUE_DEPTH
        _, reads_allowed = core_of(request).id.asked
        faults = {
            CMStatus.INVALID_LENGTH: len(request.private_data) < CMRequest.SIZE,
            CMStatus.INVALID_RECORD_FORMAT: asked.record_format != 0,
            CMStatus.INVALID_QUEUE_ID: asked.queue_id > limits.max_io_queues,
            CMStatus.INVALID_HOST_SQ_SIZE: not 0 < asked.host_sq_size < depth,
            CMStatus.INVALID_HOST_RQ_SIZE: asked.host_rq_size < asked.host_sq_size,
            CMStatus.INVALID_IRD: not reads_allowed,
            CMStatus.NO_RESOURCES: self.connections >= limits.max_connections,
        }
        return next((status for status, found in faults.items() if found), None)

    @property
    def connections(self) -> int:
        return sum(queue.session.ended is None for queue in list(self.queues.values()))

    def _accept(self, request: ConnectRequest, queue_id: int, depth: int) -> None:
        reply = CMReply(controller_rq_size=depth).pack()
        prepare = functools.partial(Queue, self, queue_id, depth)
        queue = core_of(request).reply(reply, None, queue_sizes(depth), prepare, _NO_RESOURCES)
        session = queue.session
        descriptor = session.tracker.fd
        self.queues[descriptor] = queue
        # In use, so that the descriptor stays this queue's until it is out of the tables.
        queue.channel.enter_context(session.tracker.descriptor())
        self._epoll.register(descriptor, select.EPOLLIN)
        queue.channel.callback(self._epoll.unregister, descriptor)

        def close() -> None:
            if self.queues.get(descriptor) is queue:
                self._close_queue(descriptor)

        session.on_end.append(functools.partial(self.call_soon, close))
        if session.ended is not None:
            close()

    def _close_queue(self, descriptor: int) -> None:
        queue = self.queues.pop(descriptor)
        self._busy.pop(queue, None)
        queue.channel.close()
        queue.close()
        _log.debug("queue %d of %s ended: %s", queue.id, queue.session.name, queue.session.ended)
