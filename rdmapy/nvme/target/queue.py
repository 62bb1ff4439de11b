"""One connection, and the way from a capsule to a task. Every command takes this way.

A capsule is taken only while the queue has room and its link is not stalled. So a host that sends
too much, or reads no completions, holds up only itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING

from rdmapy._base.records import place_of, struct_of
from rdmapy.nvme.target import admin, authentication, blocks, fabrics
from rdmapy.nvme.target.fused import Fuser
from rdmapy.nvme.target.plan import DO_NOT_RETRY, Plan
from rdmapy.nvme.target.ports import Port
from rdmapy.nvme.target.records import Origin
from rdmapy.nvme.target.task import Task
from rdmapy.nvme.transport.link import Link
from rdmapy.nvme.wire.command import FUSE_FIRST, FUSE_SECOND, USES_SGL, Command
from rdmapy.nvme.wire.opcodes import AdminOpcode, IOOpcode
from rdmapy.nvme.wire.sgl import KeyedSGL
from rdmapy.nvme.wire.status import Status

if TYPE_CHECKING:
    from rdmapy.nvme.target.controller import Controller
    from rdmapy.nvme.target.server import Server

_SGL_AND_FUSED_BITS = 0xC3
_FUSED = USES_SGL | FUSE_FIRST, USES_SGL | FUSE_SECOND
# A doorbell is costly, but a host that gets no answer until the last has nothing to do meanwhile.
_COMMANDS_A_DOORBELL = 8
_FABRICS = int(AdminOpcode.FABRICS)
_COMMAND_SIZE = Command.SIZE
_SGL_OFFSET = place_of(Command, "sgl")[0]
_unpack_head = struct_of(Command, "opcode", "flags", "command_id", "nsid").unpack
_unpack_sgl = struct_of(KeyedSGL, "address", "length", "rkey", "type").unpack_from


class Queue:
    """Only the target's thread uses it.

    Attributes:
        depth: the commands that it has room for. `size` is what the Connect then asked for.
        execute: carries out any command that is not a Fabrics command.
        plain_flags: those of a command that needs no more than `execute`. None while the first of
            two fused commands waits, since any command then decides its fate.
        active: the commands that have no answer yet, by id.
        parked: those among them that a plan keeps back. A late write is here even after `close`.
        heard: when the last command came.
        last_connect: when the last Connect came, or else the connection.
    """

    def __init__(self, server: Server, port: Port, queue_id: int, depth: int, link: Link) -> None:
        limits = server.catalog.limits
        self.server, self.port, self.link = server, port, link
        self.id, self.depth, self.size = queue_id, depth, depth
        self.max_transfer = limits.max_transfer
        self.capsule_size = Command.SIZE + (limits.inline_size if queue_id else 0)
        self.origin = Origin(queue_id, port_id=port.id)
        self.controller: Controller | None = None
        self.execute: Callable[[Task], None] = fabrics.refuse_before_connect
        self.login: authentication.Login | None = None
        self.locked = False
        self.fuser = Fuser(self)
        self.plain_flags: int | None = USES_SGL
        self.flow_control = True
        self.consumed = 0
        self.heard = self.last_connect = monotonic()
        self.active: dict[int, Task] = {}
        self.parked: dict[Plan, Task] = {}

    def serve(self) -> None:
        """Take up the capsules that have come: no more than a queue's worth, for fairness."""
        link, active, depth, rules = self.link, self.active, self.depth, self.server.rules
        if link.stalled or len(active) >= depth:
            return
        record, unflushed = self.server.commands.append, 0
        for capsule in islice(link.capsules, depth):
            if len(capsule) < _COMMAND_SIZE:
                link.flush()
                link.end(f"the host sent a capsule of {len(capsule)} bytes")
                return
            task = Task()
            task.queue, task.capsule, task.plan = self, capsule, None
            raw = capsule[:_COMMAND_SIZE]
            opcode, flags, command_id, task.nsid = _unpack_head(raw)
            task.opcode, task.command_id = opcode, command_id
            task.sgl = _unpack_sgl(raw, _SGL_OFFSET)
            self.consumed += 1
            if not unflushed:
                self.heard = monotonic()
            task.entry = entry = [raw, self.origin, self.heard, None]
            record(entry)
            try:
                if active.setdefault(command_id, task) is not task and not self._supersedes(task):
                    self._refuse_conflict(task)
                elif rules.commands and opcode in rules.opcodes and self._preempted(task):
                    pass
                elif flags & _SGL_AND_FUSED_BITS != self.plain_flags or opcode == _FABRICS:
                    self._take_unusual(task)
                else:
                    self.execute(task)
            except Exception as error:
                task.fail(error)
            if link.stalled or len(active) >= depth:
                return
            if (unflushed := unflushed + 1) == _COMMANDS_A_DOORBELL:
                link.flush()
                unflushed = 0

    def _take_unusual(self, task: Task) -> None:
        if self._is_fused(task):
            self.fuser.take(task)
        else:
            self.fuser.give_up()
            self._dispatch(task)

    def _is_fused(self, task: Task) -> bool:
        """And in a place where that can be."""
        marked = task.capsule[1] & _SGL_AND_FUSED_BITS in _FUSED
        return marked and self.execute is blocks.execute and task.opcode != _FABRICS

    def _dispatch(self, task: Task) -> None:
        if task.capsule[1] & _SGL_AND_FUSED_BITS != USES_SGL:
            task.complete(Status.INVALID_FIELD | DO_NOT_RETRY)
        elif task.opcode == _FABRICS:
            fabrics.execute(task)
        else:
            self.execute(task)

    def set_locked(self, locked: bool) -> None:
        """Of a connected queue: whether it must authenticate before it may do anything else."""
        assert self.controller is not None
        commands = blocks.execute if self.id else admin.execute
        self.locked, self.execute = locked, authentication.refuse if locked else commands
        if not self.id:
            self.controller.watch_keep_alive()

    def _supersedes(self, task: Task) -> bool:
        """SPDK's host forgets its event requests when it detaches, and uses their ids again."""
        first = self.active[task.command_id]
        if self.controller is None or first not in self.controller.event_requests:
            return False
        self.controller.event_requests.remove(first)
        self.take_back(first)
        self.active[task.command_id] = task
        return True

    def _refuse_conflict(self, task: Task) -> None:
        first, self.active[task.command_id] = self.active[task.command_id], task
        task.complete(Status.COMMAND_ID_CONFLICT | DO_NOT_RETRY)
        self.active[task.command_id] = first

    def _preempted(self, task: Task) -> bool:
        link = self.link
        # A rule may take its time or end the link, which earlier answers should not suffer from.
        task.plan = plan = self.server.rules.plan_for(task.entry, self._release, link.flush)
        if plan is None:
            return link.stalled and link.ended is not None
        if plan.disconnect:
            link.end("a rule said so")
        if link.ended is not None:
            return True
        if self._is_fused(task) and plan.response is None:
            return False
        self.fuser.give_up()
        if plan.failure is not None:
            task.complete(*plan.failure)
        elif plan.response is not None:
            plan.response(task)
        elif plan.blockers and not self._waits_with_its_data(task):
            self.postpone(task, plan, functools.partial(self._dispatch, task))
        else:
            return False
        return True

    def _waits_with_its_data(self, task: Task) -> bool:
        """Whether a plan blocks it in `Task.take`, when it has been admitted."""
        takes = task.opcode & 1 or task.opcode == IOOpcode.WRITE_ZEROES
        return bool(self.id and takes and task.opcode != _FABRICS)

    def plan_of(self, task: Task) -> Plan:
        """An empty one, if no rule has made one."""
        task.plan = task.plan or Plan(self._release)
        return task.plan

    def postpone(self, task: Task, plan: Plan, work: Callable[[], object]) -> None:
        """Do `work` once no rule blocks the command."""
        self.parked[plan], plan.work = task, work
        plan.arrive()
        self._go_on_if_due(plan)

    def park(self, task: Task, plan: Plan) -> None:
        """Keep the answer back for as long as `plan` says."""
        if self.active.get(task.command_id) is not task:  # a late write, with nobody to answer
            plan.forget()
            return
        self.parked[plan] = task
        plan.arrive()
        if plan.delay:
            self.server.loop.call_later(plan.delay, functools.partial(self._end_delay, plan))
        else:
            self._go_on_if_due(plan)
        if plan.pair is not None:
            plan.pair.advance()

    def _end_delay(self, plan: Plan) -> None:
        plan.delay = 0
        self._resume(plan)

    def _release(self, plan: Plan) -> None:
        self.server.loop.call_soon(functools.partial(self._resume, plan))

    def _resume(self, plan: Plan) -> None:
        if plan in self.parked:
            self._go_on_if_due(plan)
            if self.link.ended is None:
                self.link.wake()

    def _go_on_if_due(self, plan: Plan) -> None:
        if plan.blockers:
            return
        if plan.work is not None:
            if plan.pair is None:
                self.carry_out(plan)
            else:
                plan.pair.advance()
        elif not plan.delay and not plan.holders:
            task = self.parked.pop(plan)
            if plan.drop:
                self.forget(task)
            else:
                task.complete(*plan.outcome or ())

    def carry_out(self, plan: Plan) -> None:
        """Do the work that was postponed."""
        task, work, plan.work = self.parked.pop(plan), plan.work, None
        self.server.late_writes.pop(task, None)
        if work is not None and (self.link.ended is None or self._outlives_the_link(task)):
            task.attempt(work)

    def abort(self, task: Task, status: int) -> None:
        """Keep it from doing any more. It ends with `status`, now or when its data has come."""
        if task.plan in self.parked:
            plan = task.plan
            self.take_back(task)
            if self.link.ended is None:
                task.complete(status)
                if plan.pair is not None:
                    plan.outcome = status, 0
                    plan.pair.advance()
                self.link.wake()
        elif self.active.get(task.command_id) is task:
            self.plan_of(task).failure = status, 0

    def _outlives_the_link(self, task: Task) -> bool:
        plain = task.capsule[1] & _SGL_AND_FUSED_BITS == USES_SGL
        return bool(self.id and plain and task.opcode in blocks.WRITES)

    def take_back(self, task: Task) -> None:
        """Keep the rules from a command that is answered some other way, or not at all."""
        plan, task.plan = task.plan, None
        if plan is not None:
            plan.forget()
            plan.work = None
            self.parked.pop(plan, None)
            self.server.late_writes.pop(task, None)

    def forget(self, task: Task) -> None:
        """Never answer it."""
        self.take_back(task)
        del self.active[task.command_id]

    def close(self) -> None:
        """Once its link has ended."""
        for task in list(self.active.values()):
            if task.plan is not None and task.plan.work and self._outlives_the_link(task):
                del self.active[task.command_id]
                self.server.keep_late_write(task)
            else:
                self.forget(task)
        if self.login is not None:
            self.login.close()
        if self.controller is not None:
            self.controller.detach(self)
