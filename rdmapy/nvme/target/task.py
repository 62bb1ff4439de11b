"""One command, from its arrival to its answer."""

from __future__ import annotations

import errno
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from rdmapy._base.records import place_of, struct_of
from rdmapy.errors import RdmaError
from rdmapy.nvme.target.plan import DO_NOT_RETRY, Plan
from rdmapy.nvme.target.records import STATUS, Entry
from rdmapy.nvme.transport.link import SHORT_SIZE, Data
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.completion import Completion
from rdmapy.nvme.wire.opcodes import IOOpcode
from rdmapy.nvme.wire.sgl import IN_CAPSULE, KEYED, KEYED_INVALIDATE, InCapsuleSGL, KeyedSGL
from rdmapy.nvme.wire.status import Status

if TYPE_CHECKING:
    from rdmapy.nvme.target.namespace import Namespace
    from rdmapy.nvme.target.queue import Queue

_COMMAND_SIZE = Command.SIZE
_SGL_OFFSET = place_of(Command, "sgl")[0]
_LENGTH_SIZE = place_of(KeyedSGL, "length")[1]
_NO_LENGTH = bytes(_LENGTH_SIZE)
_unpack_in_capsule = struct_of(InCapsuleSGL, "offset", "length").unpack_from
_pack_completion = struct_of(
    Completion, "result", "sq_head", "queue_id", "command_id", "status"
).pack

Read = Callable[[int, int], Data]  # gets an offset and a length
Take = Callable[["Task", memoryview], None]


class Refusal(Exception):
    """Ends a command with this status. Unless it `may_retry`, it would be refused again."""

    def __init__(self, status: int, result: int = 0, *, may_retry: bool = False) -> None:
        self.status, self.result = status if may_retry else status | DO_NOT_RETRY, result


class Task:
    """Filled in by its queue. A handler ends with `complete`, `give` or `fetch`, or raises Refusal.

    Attributes:
        capsule: the command, and any data that came with it.
        place: where its data goes: the namespace, the offset, and whether to flush.
        sgl: its descriptor, taken for a keyed one: address, length (as bytes), key and type.
    """

    __slots__ = (
        "capsule",
        "command_id",
        "entry",
        "nsid",
        "opcode",
        "place",
        "plan",
        "queue",
        "sgl",
    )

    capsule: bytes
    command_id: int
    entry: Entry
    nsid: int
    opcode: int
    place: tuple[Namespace, int, int]
    plan: Plan | None
    queue: Queue
    sgl: tuple[int, bytes, int, int]

    @property
    def command(self) -> Command:
        return Command.unpack(self.capsule)

    def attempt(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """Answer for a handler that has raised `error`. One that has no status is raised again."""
        if isinstance(error, Refusal):
            self.complete(error.status, error.result)
        elif isinstance(error, RdmaError) or not isinstance(error, OSError):
            raise error
        elif error.errno in (errno.ENOSPC, errno.EDQUOT):  # from a namespace's file, as below
            self.complete(Status.CAPACITY_EXCEEDED | DO_NOT_RETRY)
        elif self.opcode in (IOOpcode.READ, IOOpcode.COMPARE, IOOpcode.VERIFY):
            self.complete(Status.UNRECOVERED_READ_ERROR | DO_NOT_RETRY)
        else:
            self.complete(Status.WRITE_FAULT | DO_NOT_RETRY)

    # Data

    def give(self, read: Read, offset: int, length: int) -> None:
        """Send the host what `read(offset, length)` returns, and complete."""
        remote, link = self._remote(length), self.queue.link
        if length > SHORT_SIZE:
            link.transfer(remote, partial(self._fill, read, offset), partial(self._moved, None))
            return
        data = read(offset, length)
        link.write(data if self.plan is None else self.plan.edited(data), remote)
        self.complete()

    def give_bytes(self, data: bytes, length: int) -> None:
        """`give` the start of `data`, padded with zeros."""
        self.give(lambda *_: data[:length].ljust(length, b"\0"), 0, length)

    @property
    def offered(self) -> int:
        """The bytes that its descriptor names."""
        if self.sgl[3] == IN_CAPSULE:
            return int(_unpack_in_capsule(self.capsule, _SGL_OFFSET)[1])
        return int.from_bytes(self.sgl[1], "little")

    def fetch(self, length: int, take: Take) -> None:
        """Get `length` bytes from the host, and hand them to `take`, which completes."""
        queue, capsule = self.queue, self.capsule
        if self.sgl[3] != IN_CAPSULE:
            queue.link.transfer(self._remote(length), None, partial(self._moved, take))
            return
        offset, offered = _unpack_in_capsule(capsule, _SGL_OFFSET)
        end = _COMMAND_SIZE + offset + offered
        if end > len(capsule) or end > queue.capsule_size:
            raise Refusal(Status.INVALID_SGL_OFFSET)
        if length > queue.max_transfer:
            raise Refusal(Status.INVALID_FIELD)
        if offered != length:
            raise Refusal(Status.INVALID_SGL_LENGTH)
        data = memoryview(capsule)[end - length : end]
        if self.plan is None:
            take(self, data)
        else:
            self.take(take, data)

    def take(self, take: Take, data: memoryview) -> None:
        """The command has all that it needs from the host. Go on, when its plan lets it."""
        plan = self.plan
        if plan is None:
            take(self, data)
        elif plan.failure is not None:
            self.complete(*plan.failure)
        elif plan.blockers or plan.pair:
            kept = memoryview(bytes(plan.edited(data)))
            self.queue.postpone(self, plan, partial(take, self, kept))
        else:
            plan.arrive()
            take(self, plan.edited(data))

    def _remote(self, length: int) -> tuple[int, int, int]:
        """Raises unless the command offers exactly `length` bytes of the host's memory."""
        address, offered, key, kind = self.sgl
        if kind != KEYED_INVALIDATE and kind != KEYED:
            raise Refusal(Status.INVALID_FIELD if kind == IN_CAPSULE else Status.INVALID_SGL_TYPE)
        if length > self.queue.max_transfer:
            raise Refusal(Status.INVALID_FIELD)
        if offered != length.to_bytes(_LENGTH_SIZE, "little") or address + length > 1 << 64:
            raise Refusal(Status.INVALID_SGL_LENGTH)
        return address, length, key

    def _fill(self, read: Read, offset: int, buffer: memoryview) -> bool:
        try:
            data = read(offset, len(buffer))
        except OSError as error:
            self.fail(error)
            return False
        buffer[:] = data if self.plan is None else self.plan.edited(data)
        return True

    def _moved(self, take: Take | None, buffer: memoryview | None) -> None:
        try:
            if buffer is None:
                self.complete(Status.INTERNAL_ERROR)
            elif take is None:
                self.complete()
            elif self.plan is None:
                take(self, buffer)
            else:
                self.take(take, buffer)
        except Exception as error:
            self.fail(error)

    # The completion

    def complete(self, status: int = 0, result: int = 0) -> None:
        """The command's work is done. Answer it: under a plan, when the queue calls this again."""
        queue, plan = self.queue, self.plan
        if plan is not None and plan.outcome is None:
            plan.outcome = status, result if status else result or plan.result
            queue.park(self, plan)
            return
        head = queue.consumed % queue.size if queue.flow_control else 0xFFFF
        # The phase bit lies below the status.
        completion = _pack_completion(result, head, queue.id, self.command_id, status << 1)
        self.entry[STATUS] = status
        del queue.active[self.command_id]
        if plan is None or not (plan.twice or plan.completion_edit):
            _, length, key, kind = self.sgl
            invalidates = kind == KEYED_INVALIDATE and length != _NO_LENGTH
            queue.link.send(completion, key if invalidates else None)
        else:
            if plan.completion_edit is not None:
                completion = plan.completion_edit(Completion.unpack(completion))
            # These invalidate no key, which a target need not: a second time would be fatal.
            for _ in range(1 + plan.twice):
                queue.link.send(completion, None)
        if status and queue.controller is not None:
            queue.controller.log_error(self, status)
