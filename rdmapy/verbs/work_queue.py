"""The inside of a send queue, a receive queue or a shared receive queue."""

from __future__ import annotations

import time
from typing import NoReturn

from rdmapy._base.waiting import Exchange
from rdmapy._native import ffi, lib, objects
from rdmapy.verbs.failures import Health, describe
from rdmapy.verbs.handle import Handle
from rdmapy.verbs.refusals import refusal_error
from rdmapy.verbs.tracker import Tracker
from rdmapy.verbs.work import Work

# Whether `poll` reports a piece of work.
CLAIMED, IF_FAILED, ALWAYS = objects.CLAIMED, objects.IF_FAILED, objects.ALWAYS


class WorkQueue(objects.QueueBase):
    __slots__ = ("datagram_qps", "handle", "health", "native")

    handle: Handle
    tracker: Tracker

    def __init__(
        self,
        tracker: Tracker,
        health: Health,
        *,
        is_send: bool,
        domain: int,
        depth: int,
        max_buffers: int,
    ) -> None:
        self.native = native = ffi.cast("struct rp_queue *", self._address())
        native.is_send, native.domain = is_send, domain
        native.depth, native.max_buffers = depth, min(max_buffers, lib.RP_MAX_BUFFERS)
        self.health = health
        self.datagram_qps: set[int] = set()

    def finished(self, work: Work, deadline: float) -> Exchange[bool]:
        """Wait until `work` has finished, well or badly. False if the deadline comes first."""
        while not self.linger(work, 0.0) and work.status is None:
            self.tracker.handle.check_open()
            if self.is_silent(work):
                raise ValueError(
                    f"{describe(work)} is unsignaled, so it cannot be waited for until a "
                    "signaled request has been posted after it"
                )
            if time.monotonic() >= deadline:
                return False
            yield self.tracker, deadline
        return True

    def refuse(self, refusal: int, work: Work) -> NoReturn:
        """Called by C, as is `react`."""
        raise refusal_error(refusal, work)

    def react(self, work: Work) -> None:
        """To work that has failed, or whose message has revoked a key."""
        if work.status:
            self.health.record(work, work.status)
        elif revoke := self.tracker.on_invalidated.get(work.invalidated_rkey or -1):
            revoke()

    def detach(self) -> None:
        lib.rp_queue_detach(self.native)

    def flush(self) -> None:
        """Finish in software what is in flight. The device must have let go of it."""
        lib.rp_queue_flush(self.native)
        self.tracker.collect()
