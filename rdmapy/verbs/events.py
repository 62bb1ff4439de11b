"""Events that a device raises on its own, and their way from the service thread to a program."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable

from rdmapy._base.waiting import Signal
from rdmapy.verbs.enums import DeviceEventType

_KEPT = 1024


@dataclasses.dataclass(frozen=True)
class DeviceEvent:
    """An event, with the port or the queue pair that it is about, if any."""

    type: DeviceEventType
    port: int | None = None
    qp_number: int | None = None


class EventInbox(Signal):
    """The latest events of one `Device`."""

    def __init__(self) -> None:
        super().__init__()
        self.events: collections.deque[DeviceEvent] = collections.deque(maxlen=_KEPT)
        # The library's own listeners, by any key. They run on the service thread.
        self.listeners: dict[object, Callable[[DeviceEvent], None]] = {}

    def deliver(self, event: DeviceEvent) -> None:
        for listener in self.listeners.copy().values():
            listener(event)
        self.events.append(event)
        self.notify()
