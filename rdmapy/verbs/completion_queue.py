"""Completion queues."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from rdmapy._base.checks import integer
from rdmapy._base.waiting import Exchange, deadline_after, run
from rdmapy._native import created, ffi, lib
from rdmapy.errors import TimedOut
from rdmapy.verbs.enums import DeviceEventType
from rdmapy.verbs.events import DeviceEvent
from rdmapy.verbs.handle import Handle, Rank, Resource
from rdmapy.verbs.tracker import Tracker
from rdmapy.verbs.work import Work

if TYPE_CHECKING:
    from rdmapy.verbs.device import Device


class CompletionQueue(Resource):
    """Where work finishes. It cannot overrun: a post that might overrun it is refused."""

    def __init__(self, device: Device, size: int) -> None:
        self._device = device
        limit = f"the limit of {device.name}"
        self._size = size = integer("size", size, 1, device.limits.max_cq_size, limit=limit)
        targets, trackers, inbox = device._context.targets, device._trackers, device._inbox
        token = lib.rp_new_token()
        # The tokens of the queue pairs and shared queues that have to hear if it fails.
        users: set[int] = set()
        self._users = users

        def on_event(event: DeviceEvent) -> None:
            if event.type == DeviceEventType.CQ_ERROR:
                # Newest first, so that queue pairs stop before their shared queue is flushed.
                for target in filter(None, map(targets.get, sorted(users, reverse=True))):
                    target(event)
                inbox.deliver(event)

        def destroy() -> int:
            targets.pop(token, None)
            trackers.discard(tracker)
            lib.rp_cq_detach(tracker.native)
            tracker.unclaimed.clear()
            result: int = lib.ibv_destroy_cq(cq)
            if lib.ibv_destroy_comp_channel(channel):
                os.close(fd)  # a removed device's CQ stays counted, which makes that call refuse
            return result

        with device._handle as context:
            channel = created(lib.ibv_create_comp_channel(context), "create a completion channel")
            cq = None
            try:
                fd = channel.fd
                os.set_blocking(fd, False)
                cq = lib.ibv_create_cq(context, size, ffi.cast("void *", token), channel, 0)
                created(cq, f"create a completion queue of {size} entries")
                tracker = Tracker(cq, size, fd)
            except BaseException:
                if cq:
                    lib.ibv_destroy_cq(cq)
                lib.ibv_destroy_comp_channel(channel)
                raise
            self._tracker = tracker
            targets[token] = on_event
            trackers.add(tracker)
            self._handle = tracker.handle = Handle(
                "completion queue", cq, destroy, (device._handle,), Rank.COMPLETION_QUEUE, tracker
            )

    @property
    def size(self) -> int:
        """How many requests can be in flight on it."""
        return self._size

    def poll(self) -> list[Work]:
        """The work that has finished and that no `wait` has claimed, oldest first. Never blocks."""
        if self._handle.closed:
            raise self._handle.closed_error()
        return self._tracker.poll()

    def wait(self, *, timeout: float | None = None) -> list[Work]:
        """Like `poll`, but waits until there is something. Look at each `status`.

        Raises:
            TimedOut: nothing finished.
        """
        deadline = deadline_after(timeout)
        return self.poll() or run(self._wait(deadline))

    def _wait(self, deadline: float) -> Exchange[list[Work]]:
        while not (finished := self.poll()):
            if time.monotonic() >= deadline:
                count = self._tracker.native.reserved
                raise TimedOut(f"no work finished in time, with {count} in flight")
            yield self._tracker, deadline
        return finished
