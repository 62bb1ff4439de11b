"""The inside of a send queue, a receive queue or a shared receive queue."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

from rdmapy._native import ffi, lib
from rdmapy._native.bases import QueueBase
from rdmapy.verbs.failures import Health
from rdmapy.verbs.handle import Handle
from rdmapy.verbs.refusals import refusal_error
from rdmapy.verbs.tracker import Tracker
from rdmapy.verbs.work import Work

if TYPE_CHECKING:
    _Base = QueueBase[Work]
else:
    _Base = QueueBase


class WorkQueue(_Base):
    __slots__ = ("datagram_qps", "handle", "has_unsignaled", "health", "native")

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
        self.has_unsignaled = False
        self.datagram_qps: set[int] = set()

    def _refuse(self, refusal: int, work: Work) -> NoReturn:
        raise refusal_error(refusal, work)

    def detach(self) -> None:
        lib.rp_queue_detach(self.native)

    def flush(self) -> None:
        """Finish in software what is in flight. The device must have let go of it."""
        lib.rp_queue_flush(self.native)
        self.tracker.collect()
