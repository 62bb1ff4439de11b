"""A posted request, from the post until its result has been read."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from rdmapy._base.waiting import Exchange, blocking_form_of, deadline_after, run
from rdmapy._native import objects
from rdmapy.errors import CompletionError, TimedOut
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import CompletionStatus, Opcode
from rdmapy.verbs.failures import completion_error, describe, why_late

if TYPE_CHECKING:
    from typing_extensions import Self

    from rdmapy.verbs.work_queue import WorkQueue

GRH_SIZE = 40


class Work(objects.WorkBase):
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
    _core: WorkQueue

    def __init__(self) -> None:
        raise TypeError("work comes from a queue pair's methods")

    @property
    def done(self) -> bool:
        """Whether the work has finished, well or badly. Looks at the device, but does not wait."""
        if self.status is None:
            self._core.tracker.collect()
        return self.status is not None

    def _wait(self, deadline: float) -> Exchange[Self]:
        self._waiters += 1  # which keeps it from `poll`
        try:
            if not (yield from self._core.finished(self, deadline)):
                raise TimedOut(f"{describe(self)} has not finished in time. {why_late(self)}")
        except BaseException:
            self._core.unclaim(self)
            raise
        finally:
            self._waiters -= 1
        if self.status:
            raise completion_error(self)
        return self

    @blocking_form_of(_wait)
    def wait(self, *, timeout: float | None = None) -> Self:
        """Wait until the work has finished, and return it. `poll` will then not report it.

        After a timeout or Ctrl-C the work is still in flight, and `wait` may be called again.

        Raises:
            CompletionError: it finished with a bad status.
            TimedOut: it has not finished.
        """
        deadline = math.inf if timeout is None else deadline_after(timeout)
        try:
            return self if self._core.linger(self, deadline) else run(self._wait(deadline))
        except CompletionError:
            raise
        except BaseException:
            self._core.unclaim(self)
            raise

    @property
    def data(self) -> bytes:
        """A copy of what a successful receive, read or atomic brought, without any header."""
        if self.status is None or self.status:
            raise ValueError(f"{describe(self)} has no data, because it has not succeeded")
        start, stop = 0, self.length
        if self.opcode is Opcode.RECEIVE:
            details = self._core.details(self)
            if details.place:
                return b""  # a write with immediate data put its bytes elsewhere
            start = GRH_SIZE if details.qp_number in self._core.datagram_qps else 0
        if isinstance(self.buffer, Buffer):
            return self.buffer.view[start:stop].tobytes()
        return b"".join(part.view for part in self.buffer)[start:stop]

    @property
    def immediate(self) -> int | None:
        """The immediate data that came with a receive, if any."""
        return self._core.details(self).immediate

    @property
    def invalidated_rkey(self) -> int | None:
        """The key that the message of a receive invalidated, if any."""
        return self._core.details(self).invalidated_rkey

    @property
    def qp_number(self) -> int | None:
        """The local queue pair. None for a shared receive that no message has taken."""
        return self._core.health.qp_number or self._core.details(self).qp_number or None

    @property
    def source_qp(self) -> int | None:
        """The queue pair that sent a received datagram."""
        details = self._core.details(self)
        if self.status or details.qp_number not in self._core.datagram_qps:
            return None
        return details.source_qp

    def __repr__(self) -> str:
        state = "in flight" if self.status is None else self.status.text
        return f"<{type(self).__name__}: {describe(self)}, {state}>"


objects.introduce(
    work=Work,
    statuses=tuple(map(CompletionStatus, range(32))),
    opcodes=(Opcode.SEND, Opcode.RECEIVE),
)
