"""Compare and Write, fused.

Each half takes the usual way until it has its data. Then the two are carried out in one turn of the
target's thread, so no other command comes between them.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from rdmapy.nvme.target.plan import DO_NOT_RETRY
from rdmapy.nvme.target.task import Task
from rdmapy.nvme.wire.command import FUSE_FIRST, FUSE_MASK, FUSE_SECOND, USES_SGL
from rdmapy.nvme.wire.opcodes import IOOpcode
from rdmapy.nvme.wire.status import Status

if TYPE_CHECKING:
    from rdmapy.nvme.target.queue import Queue

_SECONDS_FOR_THE_SECOND = 10
_MISSING = Status.MISSING_FUSED_COMMAND | DO_NOT_RETRY


class Fuser:
    """Pairs the commands of one queue."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._first: Task | None = None
        self._position = 0

    def take(self, task: Task) -> None:
        """A command that is marked as one half."""
        queue, first = self._queue, self._first
        half = task.capsule[1] & FUSE_MASK
        if half == FUSE_SECOND and first is not None and queue.consumed == self._position + 1:
            self._wait_with(None)
            Pair(first, task).begin()
            return
        self.give_up()
        if half == FUSE_FIRST:
            self._wait_with(task)
            expire = functools.partial(self._expire, self._position)
            queue.server.loop.call_later(_SECONDS_FOR_THE_SECOND, expire)
        else:
            task.complete(_MISSING)

    def give_up(self) -> None:
        """Something other than a second half has come."""
        if (first := self._first) is not None:
            self._wait_with(None)
            first.complete(_MISSING)

    def _expire(self, position: int) -> None:
        if self._first and position == self._position and self._queue.link.ended is None:
            self.give_up()
            self._queue.link.wake()

    def _wait_with(self, first: Task | None) -> None:
        self._first, self._position = first, self._queue.consumed
        self._queue.plain_flags = USES_SGL if first is None else None


class Pair:
    def __init__(self, first: Task, second: Task) -> None:
        self._queue = queue = first.queue
        self._halves = [(task, queue.plan_of(task)) for task in (first, second)]
        self._settled = False

    def begin(self) -> None:
        compare, write = (task.command for task, _ in self._halves)
        places = {(command.nsid, command.lba, command.blocks) for command in (compare, write)}
        opcodes = compare.opcode, write.opcode
        valid = len(places) == 1 and opcodes == (IOOpcode.COMPARE, IOOpcode.WRITE)
        for _, plan in self._halves:
            plan.pair = self
        for task, plan in self._halves:
            if plan.failure is not None:
                task.complete(*plan.failure)
            elif valid:
                task.attempt(functools.partial(self._queue.execute, task))
            else:
                task.complete(Status.INVALID_FIELD | DO_NOT_RETRY)

    def advance(self) -> None:
        """A half has got its data, has been released, or has ended."""
        plans = [plan for _, plan in self._halves]
        waits = any(not plan.outcome and (not plan.work or plan.blockers) for plan in plans)
        if waits or self._settled or self._queue.link.ended is not None:
            return
        self._settled = True
        for task, plan in self._halves:
            if plan.outcome is not None:
                continue
            if failures := [
                other.outcome[0] for other in plans if other.outcome and other.outcome[0]
            ]:
                status = Status.FAILED_FUSED_COMMAND | failures[0] & DO_NOT_RETRY
                plan.work = functools.partial(task.complete, status)
            self._queue.carry_out(plan)
