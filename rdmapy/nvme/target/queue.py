"""One connection: its buffers, and the way from a capsule to a task.

A receive is posted again only when its command is answered, and a command is taken up only when
a task is idle. So a host that sends too much, or reads no completions, holds up only itself.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import struct
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from rdmapy.buffers.cache import BufferCache
from rdmapy.buffers.pool import BufferPool
from rdmapy.cm.session import QueueSizes, Session
from rdmapy.errors import RegistrationError
from rdmapy.nvme.target import fabrics
from rdmapy.nvme.target.plan import DO_NOT_RETRY, Plan
from rdmapy.nvme.target.records import Origin
from rdmapy.nvme.target.task import SENDS_PER_TASK, TASK_SIZE, Task
from rdmapy.nvme.wire.command import USES_SGL, Command
from rdmapy.nvme.wire.opcodes import AdminOpcode
from rdmapy.nvme.wire.status import Status
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import Access, Opcode

if TYPE_CHECKING:
    from rdmapy.nvme.target.controller import Controller
    from rdmapy.nvme.target.server import Server

# Long transfers take turns at this much registered memory, which is locked and so scarce.
_LONG_BYTES = 2 << 20
_ROUNDS_IN_A_TURN = 4
_SGL_AND_FUSED_BITS = 0xC3
_FABRICS = int(AdminOpcode.FABRICS)
_RECEIVE, _SEND = Opcode.RECEIVE, Opcode.SEND
_unpack_command = struct.Struct("<BBHI16xQQQI").unpack_from


class Receive:
    __slots__ = ("buffer", "command", "length", "view")

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.view = buffer, buffer.view
        self.command = self.view[: Command.SIZE]
        self.length = 0


def queue_sizes(depth: int) -> QueueSizes:
    return QueueSizes(max_send_wr=SENDS_PER_TASK * depth, max_recv_wr=depth, max_send_sge=1)


class Queue:
    """Posts its receives at once. Only the target's thread uses it.

    Attributes:
        depth: the commands that it has room for. `size` is what the Connect then asked for.
        execute: carries out any command that is not a Fabrics command.
        active: the commands that have no answer yet, by id.
        parked: those among them whose answer a plan keeps back.
        heard: when the last command came.
    """

    def __init__(self, server: Server, queue_id: int, depth: int, session: Session) -> None:
        limits = server.catalog.limits
        self.server, self.session = server, session
        self.id, self.depth, self.size = queue_id, depth, depth
        self.max_transfer = limits.max_transfer
        self.capsule_size = Command.SIZE + (limits.inline_size if queue_id else 0)
        self.origin = Origin(queue_id)
        self.controller: Controller | None = None
        self.execute: Callable[[Task], None] = fabrics.refuse_before_connect
        self.channel = contextlib.ExitStack()  # the server's watch on its completion channel
        self.flow_control = True
        self.consumed = 0
        self.heard = time.monotonic()
        self.active: dict[int, Task] = {}
        self.parked: dict[Plan, Task] = {}
        self.idle: list[Task] = []
        self._tasks: list[Task] = []
        self.arrived: collections.deque[Receive] = collections.deque()
        self._borrowers: collections.deque[tuple[Task, int, Callable[[Buffer], None]]]
        self._borrowers = collections.deque()
        self._borrowed, self._budget = 0, _LONG_BYTES
        self._rules, self.record = server.rules, server.commands.append
        self._set_up_buffers(Command.SIZE + limits.inline_size)

    def _set_up_buffers(self, receive_size: int) -> None:
        session, pd = self.session, self.session.pd
        # iWARP delivers the answer to a read as a write.
        access = Access.REMOTE_WRITE if session.is_iwarp else Access.NONE
        self._task_memory = pd.allocate(self.depth * TASK_SIZE, access)
        session.on_close(self._task_memory.close)
        self._cache = BufferCache(pd, max_idle_bytes=_LONG_BYTES, access=access)
        session.on_close(self._cache.close)
        pool = BufferPool(pd, size=receive_size, count=self.depth)
        session.on_close(pool.close)
        self._receives = [Receive(pool.acquire()) for _ in range(self.depth)]
        for receive in self._receives:
            session.qp.post_recv(receive.buffer, context=receive)

    def serve(self) -> bool:
        """Do some of what there is to do. Returns False once the queue waits for an event."""
        session, arrived, idle = self.session, self.arrived, self.idle
        tracker = session.tracker
        for _ in range(_ROUNDS_IN_A_TURN):
            finished = [*tracker]
            if session.ended is not None:
                return False
            for work in finished:
                if work.status:
                    return False  # the session ends, and says so
                opcode = work.opcode
                if opcode is _RECEIVE:
                    work.context.length = work.length
                    arrived.append(work.context)
                elif opcode is _SEND:
                    idle += work.context
                else:
                    work.context.on_transferred()
            while self._borrowers and self._has_room_for(self._borrowers[0][1]):
                task, length, step = self._borrowers.popleft()
                task.attempt(self._lend, task, length, step)
            while len(idle) < len(arrived) and self._add_task():
                pass
            while arrived and idle and session.ended is None:
                self._begin(idle.pop(), arrived.popleft())
            if not finished and not tracker.unclaimed and not tracker.arm():
                return False
        return True

    def _add_task(self) -> bool:
        if len(self._tasks) == self.depth:
            return False
        start = len(self._tasks) * TASK_SIZE
        self._tasks.append(Task(self, self._task_memory[start : start + TASK_SIZE]))
        self.idle.append(self._tasks[-1])
        return True

    def _begin(self, task: Task, receive: Receive) -> None:
        if receive.length < 64:
            self.session.end(f"the host sent a capsule of {receive.length} bytes")
            return
        raw = receive.command.tobytes()
        opcode, flags, command_id, task.nsid, task.address, task.sgl, task.lba, task.control = (
            _unpack_command(raw)
        )
        task.opcode, task.command_id, task.receive = opcode, command_id, receive
        self.consumed += 1
        self.heard = now = time.monotonic()
        task.entry = entry = [raw, self.origin, now, None]
        self.record(entry)
        if self.active.setdefault(command_id, task) is not task:
            task.answer(Status.COMMAND_ID_CONFLICT | DO_NOT_RETRY, 0)
        elif self._rules.commands and self._preempted(task):
            pass
        elif flags & _SGL_AND_FUSED_BITS != USES_SGL:
            task.complete(Status.INVALID_FIELD | DO_NOT_RETRY)
        else:
            task.attempt(fabrics.execute if opcode == _FABRICS else self.execute, task)

    def _preempted(self, task: Task) -> bool:
        task.plan = plan = self._rules.plan_for(task.entry, self._release)
        if plan is not None and plan.disconnect:
            self.session.end("a rule said so")
        if self.session.ended is not None:
            return True
        if plan is None or plan.failure is None:
            return False
        task.complete(*plan.failure)
        return True

    def retire(self, task: Task) -> None:
        """Make room for the command that the host may send as soon as it has this answer."""
        if self.active.get(task.command_id) is task:
            del self.active[task.command_id]
        self.session.qp.post_recv(task.receive.buffer, context=task.receive)

    def _release(self, plan: Plan) -> None:
        self.server.call_soon(functools.partial(self.open_gate, plan))

    def open_gate(self, plan: Plan) -> None:
        plan.gates -= 1
        if not plan.gates and (task := self.parked.pop(plan, None)):
            task.answer_as_planned(plan)

    def take_back(self, task: Task) -> None:
        """Keep the rules from a command that is answered some other way, or not at all."""
        plan, task.plan = task.plan, None
        if plan is not None:
            plan.forget()
            self.parked.pop(plan, None)

    def borrow(self, task: Task, length: int, step: Callable[[Buffer], None]) -> None:
        """Call `step` with a long buffer, now or when others have given theirs back."""
        if self._borrowers or not self._has_room_for(length):
            self._borrowers.append((task, length, step))
        else:
            self._lend(task, length, step)

    def _has_room_for(self, length: int) -> bool:
        return not self._borrowed or self._borrowed + length <= self._budget

    def _lend(self, task: Task, length: int, step: Callable[[Buffer], None]) -> None:
        try:
            buffer = self._cache.acquire(length)
        except RegistrationError:
            if not self._borrowed:
                raise
            self._budget = self._borrowed  # at the locked-memory limit, go with fewer at once
            self._borrowers.appendleft((task, length, step))
            return
        self._borrowed += length
        step(buffer)

    def give_back(self, buffer: Buffer) -> None:
        self._borrowed -= len(buffer)
        buffer.release()

    def close(self) -> None:
        for task in self._tasks:
            self.take_back(task)
        self.session.close()
        if self.controller is not None:
            self.controller.detach(self)
        # Tasks and queue refer to each other, and megabytes should not wait for the collector.
        self._tasks.clear()
        self._receives.clear()
        self.arrived.clear()
        self._borrowers.clear()
        self.active.clear()
        self.idle.clear()
