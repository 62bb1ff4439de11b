"""A command, from its submission until its answer has been read."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rdmapy._base.waiting import Exchange, blocking_form_of, deadline_after, run
from rdmapy.nvme.transport.command_queue import RequestBase
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.completion import Completion
from rdmapy.nvme.wire.status import Status, answer_to

if TYPE_CHECKING:
    from rdmapy.nvme.host.queue_core import Sent

DEFAULT_TIMEOUT = 30


class Request(RequestBase):
    """A command that was submitted. It holds its memory until it is done."""

    __slots__ = ()
    _core: Sent

    @property
    def command(self) -> Command:
        """The command as it was sent, with its id and its SGL."""
        return Command.unpack(self._core.command)

    @property
    def queue_id(self) -> int:
        """The queue that it was sent on."""
        return self._core.queue.queue_id

    @property
    def done(self) -> bool:
        """Whether it has been answered, or never will be. Looks, but does not wait."""
        if not self._core.done:
            self._core.queue.pump()
        return self._core.done

    @property
    def completion(self) -> Completion | None:
        """The answer, or None if there is none."""
        return Completion.unpack(self._core.answer) if self.done and self._core.answer else None

    @property
    def status(self) -> Status | None:
        """The status in the answer, or None if there is no answer."""
        completion = self.completion
        return None if completion is None else answer_to(self.command, completion.status)

    @property
    def result(self) -> int:
        """Dwords 0 and 1 of the answer. Raises ValueError if there is none."""
        self._check_answered()
        return Completion.unpack(self._core.answer).result

    @property
    def data(self) -> bytes:
        """What it read; empty if it failed. Raises ValueError if there is no answer."""
        self._check_answered()
        return self._core.data

    def _wait(self, deadline: float, check: bool) -> Exchange[Request]:
        yield from self._core.queue.wait(self._core, deadline, check)
        return self

    @blocking_form_of(_wait)
    def wait(self, *, check: bool = True, timeout: float | None = DEFAULT_TIMEOUT) -> Request:
        """Wait for the answer, and return the request.

        After a timeout or Ctrl-C the command is still outstanding, and `wait` may be called again.

        Raises:
            CommandError: the status is not success, and `check` is true.
            Disconnected: the queue ended first.
            ProtocolError: the target broke the protocol, which ends the queue.
            TimedOut: there is no answer yet.
        """
        if timeout is DEFAULT_TIMEOUT and self._core.succeeded:
            return self  # there is no timeout to check, and no need to read the clock
        deadline = deadline_after(timeout)
        return self if self._core.linger(deadline) else run(self._wait(deadline, check))

    def _check_answered(self) -> None:
        if not (self.done and self._core.answer):
            raise ValueError(f"{self._core.queue.describe(self._core)} has not been answered")

    def __repr__(self) -> str:
        return f"<Request {self._core.queue.describe_fully(self._core)}>"
