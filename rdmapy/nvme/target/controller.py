"""A controller: what one host's admin Connect made, until that connection ends."""

from __future__ import annotations

import collections
import functools
import time
from typing import TYPE_CHECKING

from rdmapy._base.event_loop import Timer
from rdmapy.nvme.target.catalog import Subsystem
from rdmapy.nvme.target.namespace import Namespace
from rdmapy.nvme.target.notifications import Notifications
from rdmapy.nvme.target.plan import DO_NOT_RETRY
from rdmapy.nvme.target.reservation_state import HostId
from rdmapy.nvme.target.task import Refusal, Task
from rdmapy.nvme.wire import admin
from rdmapy.nvme.wire.ana import ANAState
from rdmapy.nvme.wire.connect import ConnectData
from rdmapy.nvme.wire.identify import keep_alive_in_force
from rdmapy.nvme.wire.logs import ErrorLogEntry
from rdmapy.nvme.wire.opcodes import ALL_NAMESPACES, Feature, LogPage
from rdmapy.nvme.wire.properties import SHUTDOWN_COMPLETE, Configuration, ControllerStatus
from rdmapy.nvme.wire.status import Status

if TYPE_CHECKING:
    from rdmapy.nvme.target.queue import Queue

ERROR_LOG_ENTRIES = 64
EVENT_REQUESTS = 4
KAS = 1
TEMPERATURE, WARNING_TEMPERATURE, CRITICAL_TEMPERATURE = 293, 343, 358  # in kelvins
# One feature has two values. This key for the second is no feature's number.
UNDER_TEMPERATURE = 0x100 | Feature.TEMPERATURE_THRESHOLD

_DISCOVERY_KEEP_ALIVE_MS = 120_000
_MOST_REQUESTED_EVENTS = 256
# The bit that turns each on, if it has one.
_EVENTS = {
    LogPage.RESERVATION_NOTIFICATION: (None, admin.RESERVATION_NOTIFIED),
    LogPage.SMART: (admin.TEMPERATURE_WARNING, admin.TEMPERATURE_CROSSED),
    LogPage.CHANGED_NAMESPACES: (admin.NAMESPACE_CHANGE_NOTICES, admin.NAMESPACES_CHANGED),
    LogPage.ANA: (admin.ANA_CHANGE_NOTICES, admin.ANA_CHANGED),
    LogPage.DISCOVERY: (admin.DISCOVERY_CHANGE_NOTICES, admin.DISCOVERY_CHANGED),
}


def rounded_keep_alive(milliseconds: int) -> int:
    return min(keep_alive_in_force(milliseconds, KAS), 0xFFFF_FFFF)


class Controller:
    """Only the target's thread uses it.

    Attributes:
        features: the value of each feature that it has; `defaults` are those after a reset.
        event_requests: the Asynchronous Event Requests that wait for something to report.
    """

    def __init__(
        self, queue: Queue, subsystem: Subsystem, number: int, host: ConnectData, keep_alive_ms: int
    ) -> None:
        self.server, self.subsystem, self.id, self.host = queue.server, subsystem, number, host
        self.admin_queue, self.port = queue, queue.port
        self.namespaces = subsystem.namespaces
        self.host_id: HostId = host.host_id if host.host_id.int else number
        self.io_queues: dict[int, Queue] = {}
        catalog = self.server.catalog
        self.is_discovery = subsystem is catalog.discovery
        self.configuration = Configuration.from_int(0)
        self.status = ControllerStatus()
        self.defaults: dict[int, int] = {
            Feature.ASYNC_EVENT_CONFIGURATION: 0,
            Feature.KEEP_ALIVE_TIMER: rounded_keep_alive(keep_alive_ms),
        }
        if not self.is_discovery:
            self.defaults |= {
                Feature.ARBITRATION: 0,
                Feature.POWER_MANAGEMENT: 0,
                Feature.TEMPERATURE_THRESHOLD: WARNING_TEMPERATURE,
                UNDER_TEMPERATURE: 0,
                Feature.ERROR_RECOVERY: 0,
                Feature.VOLATILE_WRITE_CACHE: 1,
                Feature.NUMBER_OF_QUEUES: admin.pack_queue_count(catalog.limits.max_io_queues),
                Feature.WRITE_ATOMICITY: 0,
            }
        self.features = dict(self.defaults)
        self.caches_writes = True
        self.errors: collections.deque[ErrorLogEntry] = collections.deque(maxlen=ERROR_LOG_ENTRIES)
        self.changed_namespaces: set[int] = set()
        self.event_requests: list[Task] = []
        self._unreported: dict[LogPage, None] = {}
        self._unread: set[LogPage] = set()
        self._requested: collections.deque[int] = collections.deque(maxlen=_MOST_REQUESTED_EVENTS)
        self.notifications = self._new_notifications()
        self._ana_changes_before = self._all_ana_changes()
        self._timer: Timer | None = None
        self.watch_keep_alive()

    @property
    def alive(self) -> bool:
        return self.admin_queue.link.ended is None

    @property
    def warns_of_temperature(self) -> bool:
        over = self.features[Feature.TEMPERATURE_THRESHOLD]
        return not self.features[UNDER_TEMPERATURE] < TEMPERATURE < over

    def has_queue(self, queue_id: int) -> bool:
        return queue_id in self.io_queues and self.io_queues[queue_id].link.ended is None

    def peers(self) -> list[Controller]:
        """All that its subsystem has now, itself included."""
        controllers = self.server.controllers.values()
        return [each for each in controllers if each.subsystem is self.subsystem and each.alive]

    def has(self, namespace: Namespace) -> bool:
        return namespace.attached and self.id not in namespace.hidden_from

    def attached(self) -> dict[int, Namespace]:
        """Its active namespaces, by rising id."""
        found = sorted(self.namespaces.copy().items())
        return {nsid: namespace for nsid, namespace in found if self.has(namespace)}

    def named_by(self, nsid: int) -> list[Namespace]:
        """One active namespace, or all of them."""
        attached = self.attached()
        if nsid == ALL_NAMESPACES:
            return list(attached.values())
        if nsid not in attached:
            raise Refusal(Status.INVALID_NAMESPACE)
        return [attached[nsid]]

    def ana_state(self, namespace: Namespace) -> ANAState:
        return self.port.groups[namespace.ana_group].state

    def ana_groups(self) -> dict[int, list[int]]:
        """The ids of its namespaces, by group. Both rise."""
        groups: dict[int, list[int]] = {}
        for nsid, namespace in self.attached().items():
            groups.setdefault(namespace.ana_group, []).append(nsid)
        return dict(sorted(groups.items()))

    def ana_changes(self) -> collections.Counter[int]:
        """How often each group has changed since this controller was made or reset."""
        return self._all_ana_changes() - self._ana_changes_before

    def _all_ana_changes(self) -> collections.Counter[int]:
        members, groups = self.subsystem.group_changes, self.port.groups
        return collections.Counter({n: members[n] + each.changes for n, each in groups.items()})

    def configure(self, value: int) -> None:
        """Act on a write to CC."""
        old, new = self.configuration, Configuration.from_int(value)
        self.configuration = new
        if old.enable and not new.enable:
            self._reset()
        elif new.enable and not old.enable:
            usable = self._can_run_with(new)
            self.status = ControllerStatus(ready=usable, fatal=not usable)
        if new.shutdown and not old.shutdown:
            self.subsystem.flush()
            self.status = ControllerStatus(ready=self.status.ready, shutdown=SHUTDOWN_COMPLETE)

    def _can_run_with(self, wanted: Configuration) -> bool:
        if wanted.command_set or wanted.page_shift or wanted.arbitration:
            return False
        # A host may leave the entry sizes 0 until it needs I/O queues.
        return wanted.sq_entry_shift in (0, 6) and wanted.cq_entry_shift in (0, 4)

    def _reset(self) -> None:
        self._end_io_queues("its controller was reset")
        for task in self.event_requests:
            self.admin_queue.forget(task)
        self.event_requests.clear()
        self._unreported.clear()
        self._unread.clear()
        self._requested.clear()
        self.notifications = self._new_notifications()
        self.features, self.caches_writes = dict(self.defaults), True
        self._ana_changes_before = self._all_ana_changes()
        self.status = ControllerStatus()
        self.watch_keep_alive()

    def _end_io_queues(self, reason: str) -> None:
        for queue in list(self.io_queues.values()):
            queue.link.end(reason)

    def detach(self, queue: Queue) -> None:
        if queue is self.admin_queue:
            if self._timer is not None:
                self._timer.cancel()
            self.event_requests.clear()
            self._end_io_queues("its admin queue has gone")
            for namespace in list(self.namespaces.values()):
                namespace.hidden_from.discard(self.id)
            del self.server.controllers[self.subsystem.nqn, self.id]
        elif self.io_queues.get(queue.id) is queue:
            del self.io_queues[queue.id]

    def watch_keep_alive(self) -> None:
        """End the controller if its host has been silent for too long, or look again by then."""
        if self._timer is not None:
            self._timer.cancel()
        milliseconds = self.features[Feature.KEEP_ALIVE_TIMER]
        if not milliseconds and self.is_discovery:
            milliseconds = _DISCOVERY_KEEP_ALIVE_MS
        if not milliseconds or self.admin_queue.locked:  # its login has a timer of its own
            return
        heard = max(queue.heard for queue in (self.admin_queue, *self.io_queues.values()))
        left = heard + milliseconds / 1000 - time.monotonic()
        if left > 0:
            self._timer = self.server.loop.call_later(left, self.watch_keep_alive)
        else:
            self.admin_queue.link.end(f"its keep-alive timer of {milliseconds} ms expired")

    def log_error(self, task: Task, status: int) -> None:
        self.subsystem.usage.errors += 1
        on_io_queue = bool(task.queue.id)
        self.errors.appendleft(
            ErrorLogEntry(
                error_count=self.subsystem.usage.errors,
                queue_id=task.queue.id,
                command_id=task.command_id,
                status=Status(status & 0x7FF),
                do_not_retry=bool(status & DO_NOT_RETRY),
                error_byte=0xFF,
                lba=task.command.lba if on_io_queue else 0,
                nsid=task.nsid,
            )
        )

    def announce(self, page: LogPage) -> None:
        """Tell the host, if it wants to know, that this log has changed."""
        bit = _EVENTS[page][0]
        wanted = bit is None or self.features[Feature.ASYNC_EVENT_CONFIGURATION] & bit
        if wanted and page not in self._unread:
            self._unread.add(page)
            self._unreported[page] = None
            self.report_events()

    def announce_namespace(self, nsid: int) -> None:
        self.changed_namespaces.add(nsid)
        self.announce(LogPage.CHANGED_NAMESPACES)

    def _new_notifications(self) -> Notifications:
        return Notifications(functools.partial(self.announce, LogPage.RESERVATION_NOTIFICATION))

    def send_event(self, event: int) -> None:
        """Whether or not the host has asked for its kind."""
        self._requested.append(event)
        self.report_events()

    def report_events(self) -> None:
        while (self._unreported or self._requested) and self.event_requests and self.alive:
            if self._requested:
                event = self._requested.popleft()
            else:
                event = int(_EVENTS[self._unreported.popitem()[0]][1])
            self.event_requests.pop(0).complete(0, event)
            self.admin_queue.link.wake()

    def clear_event(self, page: LogPage) -> None:
        """The host has read this log, so the next change is news again."""
        self._unread.discard(page)
        self._unreported.pop(page, None)
