"""A posted request, from the post until its result has been read."""

from __future__ import annotations

import struct
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from rdmapy._base.waiting import Exchange, deadline_after, run
from rdmapy._native import lib
from rdmapy._native.bases import WorkBase
from rdmapy.errors import TimedOut
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import CompletionStatus, Opcode
from rdmapy.verbs.failures import completion_error, describe
from rdmapy.verbs.handle import Hold
from rdmapy.verbs.tracker import ALWAYS, CLAIMED, IF_FAILED

if TYPE_CHECKING:
    from typing_extensions import Self

    from rdmapy.verbs.remote import RemoteBuffer
    from rdmapy.verbs.work_queue import WorkQueue

GRH_SIZE = 40
_WITH_IMMEDIATE, _WITH_INVALIDATE = 2, 8


class Details(NamedTuple):
    """struct rp_details. For a receive that worked, `place` is 1 if a write consumed it."""

    status: int
    vendor_error: int
    length: int
    place: int
    flags: int
    immediate: int
    qp_number: int
    source_qp: int
    source_lid: int
    service_level: int
    path_bits: int


_unpack_details = struct.Struct("=8IHBB").unpack


class Work(WorkBase):
    """A request that was posted. It holds its buffers until it has finished.

    Attributes:
        status: None while the work is in flight.
        length: the bytes moved, once it has succeeded. A datagram counts its 40-byte header.
        opcode: what it does.
        buffer: the local buffer or buffers that it was posted with.
        context: whatever was passed to the post.
    """

    __slots__ = ()

    status: CompletionStatus | None
    length: int
    opcode: Opcode
    buffer: Buffer | tuple[Buffer, ...]
    context: Any
    _hold: Hold
    _on_finish: Callable[[Work], None] | None
    _queue: WorkQueue
    _remote: RemoteBuffer | None
    _report: int

    @property
    def _details(self) -> Details | None:
        packed = self._packed_details
        return None if packed is None else Details._make(_unpack_details(packed))

    @property
    def done(self) -> bool:
        """Whether the work has finished, well or badly. Looks at the device, but does not wait."""
        if self.status is None:
            self._queue.tracker.collect()
        return self.status is not None

    def wait(self, *, timeout: float | None = None) -> Self:
        """Wait until the work has finished, and return it. `poll` will then not report it.

        After a timeout or Ctrl-C the work is still in flight, and `wait` may be called again.

        Raises:
            CompletionError: it finished with a bad status.
            TimedOut: it has not finished.
        """
        if timeout is None and self._claim():
            return self
        deadline = deadline_after(timeout)
        return self if self._claim() else run(self._wait(deadline))

    def _wait(self, deadline: float) -> Exchange[Self]:
        """`wait` as an exchange."""
        report, self._report = self._report, CLAIMED
        try:
            yield from self._finished(deadline)
        except BaseException:
            self._unclaim(report)
            raise
        if not self._claim():
            raise completion_error(self)
        return self

    def _finished(self, deadline: float) -> Exchange[None]:
        queue = self._queue
        tracker = queue.tracker
        while not self.done:
            tracker.handle.check_open()
            if queue.has_unsignaled and lib.rp_queue_is_silent(queue.native, id(self)):
                raise ValueError(
                    f"{describe(self)} is unsignaled, so it cannot be waited for until a "
                    "signaled request has been posted after it"
                )
            if time.monotonic() >= deadline:
                raise TimedOut(f"{describe(self)} has not finished in time. {self._why_late()}")
            yield tracker, deadline

    def _why_late(self) -> str:
        if self.opcode is Opcode.RECEIVE:
            return "Nothing has arrived."
        if self.opcode is Opcode.SEND:
            return "The peer may have no receive posted, or may be gone."
        return "The peer may be gone, or a send ahead of this may be waiting for a receive."

    def _unclaim(self, report: int) -> None:
        self._report = report
        if self.status is not None and (report == ALWAYS or (report == IF_FAILED and self.status)):
            self._queue.tracker.unclaimed[self] = None

    @property
    def data(self) -> bytes:
        """A copy of what a successful receive, read or atomic brought, without any header."""
        if self.status is None or self.status:
            raise ValueError(f"{describe(self)} has no data, because it has not succeeded")
        start, stop = 0, self.length
        if self.opcode is Opcode.RECEIVE and (details := self._details) is not None:
            if details.place:
                return b""  # a write with immediate data put its bytes elsewhere
            start = GRH_SIZE if details.qp_number in self._queue.datagram_qps else 0
        if isinstance(self.buffer, Buffer):
            return self.buffer.view[start:stop].tobytes()
        return b"".join(part.view for part in self.buffer)[start:stop]

    @property
    def immediate(self) -> int | None:
        """The immediate data that came with a receive, if any."""
        return self._flagged(_WITH_IMMEDIATE)

    @property
    def invalidated_rkey(self) -> int | None:
        """The key that the message of a receive invalidated, if any."""
        return self._flagged(_WITH_INVALIDATE)

    def _flagged(self, flag: int) -> int | None:
        details = self._details
        return details.immediate if details is not None and details.flags & flag else None

    @property
    def qp_number(self) -> int | None:
        """The local queue pair. None for a shared receive that no message has taken."""
        return self._queue.health.qp_number or (self._details and self._details.qp_number) or None

    @property
    def source_qp(self) -> int | None:
        """The queue pair that sent a received datagram."""
        details = self._details
        if details is None or details.status or details.qp_number not in self._queue.datagram_qps:
            return None
        return details.source_qp

    def _culprit(self) -> tuple[Opcode, Buffer | tuple[Buffer, ...], RemoteBuffer | None]:
        """The request to name in a message."""
        return self.opcode, self.buffer, self._remote

    def __repr__(self) -> str:
        state = "in flight" if self.status is None else self.status.text
        return f"<{type(self).__name__}: {describe(self)}, {state}>"


Work._configure(Work, tuple(map(CompletionStatus, range(32))))
