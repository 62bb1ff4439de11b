"""One command, from its arrival until the host's adapter has its completion."""

from __future__ import annotations

import errno
import functools
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING

from rdmapy.errors import RdmaError, RegistrationError
from rdmapy.nvme.target.plan import DO_NOT_RETRY, Plan
from rdmapy.nvme.target.records import STATUS, Entry
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.completion import Completion
from rdmapy.nvme.wire.opcodes import IOOpcode
from rdmapy.nvme.wire.sgl import IN_CAPSULE, KEYED, KEYED_INVALIDATE
from rdmapy.nvme.wire.status import Status
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import Opcode, SendFlags
from rdmapy.verbs.requests import SEND_WITH_INVALIDATE
from rdmapy.verbs.work_queue import ALWAYS, IF_FAILED

if TYPE_CHECKING:
    from rdmapy.nvme.target.queue import Queue, Receive

STAGING_SIZE = 4096
TASK_SIZE = STAGING_SIZE + 64
SENDS_PER_TASK = 3  # its data, its completion, and that again

_SEND, _WRITE, _READ = Opcode.SEND, Opcode.WRITE, Opcode.READ
_UNSIGNALED = int(SendFlags.UNSIGNALED)
pack_completion = struct.Struct("<QHHHH").pack_into

Step = Callable[[memoryview], None]


class Refusal(Exception):
    """Ends a command with this status. The same command would be refused again."""

    def __init__(self, status: int, result: int = 0) -> None:
        self.status, self.result = status | DO_NOT_RETRY, result


class Task:
    """Reused for command after command, with its own memory for short data and a completion.

    A handler ends with `complete`, `give` or `fetch`, or raises Refusal.

    Attributes:
        address: with `sgl`, the two halves of the command's descriptor.
        lba: dwords 10 and 11. `control` is dword 12.
        block_size: of the namespace, for rules that count in blocks.
        outcome: the status and result of a command whose answer is kept back.
    """

    __slots__ = (
        "_long", "_memory", "_post", "_then", "address", "block_size",
        "command_id", "control", "entry", "lba", "nsid", "opcode", "outcome", "part", "part_view",
        "plan", "queue", "receive", "reply", "reply_view", "sgl",
    )  # fmt: skip

    address: int
    command_id: int
    control: int
    entry: Entry
    lba: int
    nsid: int
    opcode: int
    outcome: tuple[int, int]
    receive: Receive
    sgl: int
    _then: Callable[[], None]

    def __init__(self, queue: Queue, memory: Buffer) -> None:
        self.queue = queue
        self.plan: Plan | None = None
        self.block_size = 0
        self._post = queue.session.queues.send.post
        self._memory = memory
        self.part = memory[:STAGING_SIZE]
        self.part_view = self.part.view
        self._long: Buffer | None = None
        self.reply = memory[STAGING_SIZE : STAGING_SIZE + Completion.SIZE]
        self.reply_view = self.reply.view

    @property
    def command(self) -> Command:
        return Command.unpack(self.entry[0])

    def attempt(self, step: Callable[..., None], *arguments: object) -> None:
        try:
            step(*arguments)
        except Refusal as refusal:
            self.complete(refusal.status, refusal.result)
        except RegistrationError:
            self.complete(Status.INTERNAL_ERROR)
        except RdmaError:
            raise
        except OSError as error:  # from a namespace's file
            self.complete(self._media_status(error) | DO_NOT_RETRY)

    def _media_status(self, error: OSError) -> Status:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return Status.CAPACITY_EXCEEDED
        reads = self.opcode in (IOOpcode.READ, IOOpcode.COMPARE)
        return Status.UNRECOVERED_READ_ERROR if reads else Status.WRITE_FAULT

    # Data

    def check_keyed(self, length: int) -> None:
        """Raise unless the command offers exactly `length` bytes of the host's memory."""
        kind = self.sgl >> 56
        if kind not in (KEYED, KEYED_INVALIDATE):
            raise Refusal(Status.INVALID_FIELD if kind == IN_CAPSULE else Status.INVALID_SGL_TYPE)
        if length > self.queue.max_transfer:
            raise Refusal(Status.INVALID_FIELD)
        if self.sgl & 0xFFFFFF != length or self.address + length > 1 << 64:
            raise Refusal(Status.INVALID_SGL_LENGTH)

    def give(self, length: int, fill: Step) -> None:
        """Have `fill` write `length` bytes, send those to the host, and complete."""
        self.check_keyed(length)
        if length > STAGING_SIZE or self.plan is not None:
            self._with_staging(length, functools.partial(self._give_staged, fill))
            return
        # The completion follows on the same queue, so it cannot overtake the data.
        part = self.short_staging(length)
        fill(self.part_view)
        remote = self.address, length, self.sgl >> 24 & 0xFFFFFFFF
        self._post(_WRITE, part, remote, (_WRITE, _UNSIGNALED, 0), None, IF_FAILED, self)
        self.answer(0, 0)

    def give_bytes(self, data: bytes, length: int) -> None:
        """`give` the start of `data`, padded with zeros."""

        def fill(view: memoryview) -> None:
            view[:] = data[:length].ljust(length, b"\0")

        self.give(length, fill)

    def fetch(self, length: int, take: Step) -> None:
        """Get `length` bytes from the host, and hand them to `take`, which completes."""
        if self.sgl >> 56 != IN_CAPSULE:
            self.check_keyed(length)
            self._with_staging(length, functools.partial(self._fetch_staged, take))
            return
        start, offered = Command.SIZE + self.address, self.sgl & 0xFFFFFFFF
        if start + offered > min(self.receive.length, self.queue.capsule_size):
            raise Refusal(Status.INVALID_SGL_OFFSET)
        if length > self.queue.max_transfer:
            raise Refusal(Status.INVALID_FIELD)
        if offered != length:
            raise Refusal(Status.INVALID_SGL_LENGTH)
        self._take(take, self.receive.view[start : start + length])

    def short_staging(self, length: int) -> Buffer:
        if len(self.part_view) != length:
            self.part = self._memory[:length]
            self.part_view = self.part.view
        return self.part

    def _with_staging(self, length: int, step: Callable[[Buffer], None]) -> None:
        def with_long(buffer: Buffer) -> None:
            self._long = buffer
            step(buffer)

        if length <= STAGING_SIZE:
            step(self.short_staging(length))
        else:
            self.queue.borrow(self, length, with_long)

    def _give_staged(self, fill: Step, buffer: Buffer) -> None:
        view = buffer.view
        fill(view)
        self._edit(view)
        self._transfer(_WRITE, buffer, self.complete)

    def _fetch_staged(self, take: Step, buffer: Buffer) -> None:
        self._transfer(_READ, buffer, functools.partial(self._take, take, buffer.view))

    def _take(self, take: Step, view: memoryview) -> None:
        if self.plan is not None:
            self._edit(view)
        take(view)

    def _edit(self, view: memoryview) -> None:
        for edit in self.plan.data_edits if self.plan is not None else ():
            edit(view, self.block_size)

    def _transfer(self, opcode: Opcode, buffer: Buffer, then: Callable[[], None]) -> None:
        self._then = then
        remote = self.address, len(buffer), self.sgl >> 24 & 0xFFFFFFFF
        self._post(opcode, buffer, remote, None, None, ALWAYS, self)

    def on_transferred(self) -> None:
        self.attempt(self._then)

    # The completion

    def complete(self, status: int = 0, result: int = 0) -> None:
        """The command's work is done. Answer it, unless its plan says otherwise."""
        if self._long is not None:
            buffer, self._long = self._long, None
            self.queue.give_back(buffer)
        plan = self.plan
        if plan is None:
            self.answer(status, result)
            return
        self.outcome = status, result
        self.queue.parked[plan] = self
        if plan.delay:
            self.queue.server.call_later(plan.delay, functools.partial(self.queue.open_gate, plan))
        else:
            self.queue.open_gate(plan)

    def answer(self, status: int, result: int) -> None:
        queue = self.queue
        self._prepare_answer(status, result)
        sgl = self.sgl
        if sgl >> 56 == KEYED_INVALIDATE and sgl & 0xFFFFFF:
            self._send_invalidating()
        else:
            self._post(_SEND, self.reply, None, None, None, ALWAYS, (self,))
        if status and queue.controller is not None:
            queue.controller.log_error(self, status)

    def answer_as_planned(self, plan: Plan) -> None:
        self.plan = None
        if plan.drop:
            self.queue.retire(self)
            self.queue.idle.append(self)
            return
        if plan.completion_edit is None and not plan.twice:
            self.answer(*self.outcome)
            return
        self._prepare_answer(*self.outcome)
        reply = self.reply
        if plan.completion_edit is not None:
            data = plan.completion_edit(Completion.unpack(self.reply_view))
            reply = self._memory[: len(data)]
            reply.view[:] = data
        # These invalidate no key, which a target need not: a second time would be fatal.
        for report in (IF_FAILED, ALWAYS) if plan.twice else (ALWAYS,):
            self._post(_SEND, reply, None, None, None, report, (self,))

    def _prepare_answer(self, status: int, result: int) -> None:
        queue = self.queue
        head = queue.consumed % queue.size if queue.flow_control else 0xFFFF
        pack_completion(self.reply_view, 0, result, head, queue.id, self.command_id, status << 1)
        self.entry[STATUS] = status
        queue.retire(self)

    def _send_invalidating(self) -> None:
        options = SEND_WITH_INVALIDATE, 0, self.sgl >> 24 & 0xFFFFFFFF
        self._post(_SEND, self.reply, None, options, None, ALWAYS, (self,))
