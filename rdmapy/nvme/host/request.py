"""A command, from its submission until its answer has been read."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from rdmapy._base.waiting import Exchange, deadline_after
from rdmapy.errors import RdmaError
from rdmapy.nvme.host.errors import CommandError
from rdmapy.nvme.host.methods import DEFAULT_TIMEOUT, blocking
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.completion import Completion
from rdmapy.nvme.wire.describe import describe_command, describe_status
from rdmapy.nvme.wire.status import Status

if TYPE_CHECKING:
    from rdmapy.nvme.transport.memory import Loan
    from rdmapy.nvme.transport.queue_core import QueueCore


class Entry:
    """What a queue's history keeps of a command: no data, and nothing decoded until it is shown."""

    __slots__ = ("answer", "ended", "packed", "started")

    def __init__(self, packed: bytes | bytearray) -> None:
        self.packed = packed
        self.answer = b""
        self.started = time.monotonic()
        self.ended: float | None = None

    @property
    def command(self) -> Command:
        return Command.unpack(self.packed.ljust(Command.SIZE, b"\0"))

    def describe(self, queue_id: int) -> str:
        command = self.command
        what = f"id {command.command_id}: {describe_command(command, admin=not queue_id)}"
        if self.ended is None:
            return f"{what}: no answer yet"
        if not self.answer:
            return f"{what}: never answered"
        outcome = describe_status(command, Completion.unpack(self.answer))
        return f"{what}: {outcome}, after {(self.ended - self.started) * 1000:.1f} ms"


class Request:
    """A command that was submitted. It holds its memory until it is done."""

    __slots__ = ("_core", "_data", "_entry", "_loan")

    def __init__(self, core: QueueCore, entry: Entry, loan: Loan | None) -> None:
        self._core, self._entry, self._loan = core, entry, loan
        self._data = b""

    @property
    def command(self) -> Command:
        """The command as it was sent, with its id and its SGL."""
        return self._entry.command

    @property
    def queue_id(self) -> int:
        """The queue that it was sent on."""
        return self._core.queue_id

    @property
    def done(self) -> bool:
        """Whether it has been answered, or never will be. Looks, but does not wait."""
        if self._entry.ended is None:
            self._core.pump()
        return self._entry.ended is not None

    @property
    def completion(self) -> Completion | None:
        """The answer, or None if there is none."""
        return Completion.unpack(self._entry.answer) if self.done and self._entry.answer else None

    @property
    def status(self) -> Status | None:
        """The status in the answer, or None if there is no answer."""
        completion = self.completion
        return None if completion is None else completion.status.for_opcode(self.command.opcode)

    @property
    def result(self) -> int:
        """Dwords 0 and 1 of the answer. Raises ValueError if there is none."""
        self._check_answered()
        return int.from_bytes(self._entry.answer[:8], "little")

    @property
    def data(self) -> bytes:
        """What it read; empty if it failed. Raises ValueError if there is no answer."""
        self._check_answered()
        return self._data

    @blocking
    def wait(
        self, *, check: bool = True, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Exchange[Request]:
        """Wait for the answer, and return the request.

        After a timeout or Ctrl-C the command is still outstanding, and `wait` may be called again.

        Raises:
            CommandError: the status is not success, and `check` is true.
            Disconnected: the queue ended first.
            ProtocolError: the target broke the protocol, which ends the queue.
            TimedOut: there is no answer yet.
        """
        return self._wait(deadline_after(timeout), check)

    def _wait(self, deadline: float, check: bool = True) -> Exchange[Request]:
        yield from self._core.finished(self, deadline)
        if (error := self._error(check)) is not None:
            raise error
        return self

    def _error(self, check: bool = True) -> RdmaError | None:
        answer, core = self._entry.answer, self._core
        if not answer:
            return core.error(self._describe())
        if check and (answer[14] & 0xFE or answer[15] & 0x0F):
            completion = Completion.unpack(answer)
            return CommandError(
                self.command, completion, queue_id=core.queue_id, history=core.describe_history()
            )
        return None

    def _finish(self, answer: bytes) -> None:
        loan, self._loan = self._loan, None
        try:
            if loan is not None:
                succeeded = bool(answer) and not (answer[14] & 0xFE or answer[15] & 0x0F)
                self._data = loan.end(succeeded=succeeded)
            self._entry.answer = answer
        finally:
            self._entry.ended = time.monotonic()

    def _check_answered(self) -> None:
        if not (self.done and self._entry.answer):
            raise ValueError(f"{self._describe()} has not been answered")

    def _describe(self) -> str:
        return describe_command(self.command, admin=not self._core.queue_id)

    def __repr__(self) -> str:
        return f"<Request {self._entry.describe(self._core.queue_id)}>"
