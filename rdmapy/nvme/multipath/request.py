"""A submitted command that follows its namespace from path to path."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from rdmapy._base.core import core_of
from rdmapy._base.waiting import Exchange, blocking, deadline_after
from rdmapy.errors import Disconnected, QueueFull, RdmaError, TimedOut
from rdmapy.nvme.host.errors import CommandError
from rdmapy.nvme.host.namespace import Namespace
from rdmapy.nvme.host.request import DEFAULT_TIMEOUT, Request
from rdmapy.nvme.multipath.connection import Leg
from rdmapy.nvme.multipath.router import Effect, Router
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.completion import Completion
from rdmapy.nvme.wire.status import Status

_LOOK_AGAIN = 0.1


class Errand:
    """One thread at a time takes its steps, so that it is never sent twice at once.

    Attributes:
        attempt: the latest that went out.
        error: what it has ended in.
    """

    def __init__(
        self, router: Router, effect: Effect, submit: Callable[[Namespace], Request]
    ) -> None:
        self.router, self._effect, self._submit = router, effect, submit
        self.attempt: tuple[Leg, Request] | None = None
        self.error: RdmaError | None = None
        self.is_out = self.done = self._busy = False

    def send(self) -> bool:
        """Returns whether a path could be tried. Raises QueueFull if that has no room."""
        while leg := self.router.ready(self._effect):
            try:
                if self._effect is Effect.NONE:
                    self._send_on(leg)
                else:
                    leg.connection.changing(self._send_on, leg)
                return True
            except Disconnected as error:  # it was not sent
                self.router.excuse(leg, error, Effect.NONE)
        return False

    def put_off(self) -> None:
        """It has no path for now. No more may wait than a queue would have taken."""
        waiting, depth = self.router.waiting, self.router.latest.connection.association.io[0].depth
        if len(waiting) >= depth:
            raise QueueFull(f"no path takes commands now, and {depth} are waiting for one")
        waiting.add(self)

    def _send_on(self, leg: Leg) -> None:
        request = self._submit(leg.namespace)
        self.attempt, self.is_out = (leg, request), True
        self.router.waiting.discard(self)
        if self._effect is not Effect.NONE:
            leg.connection.follow(core_of(request))

    def advance(self) -> bool:
        """Do what can be done without waiting. Returns whether it is done."""
        if self.done or self._busy:
            return self.done
        self._busy = True
        try:
            if self.is_out:
                self._look_at_the_answer()
            if not (self.is_out or self.done):
                with contextlib.suppress(QueueFull):
                    self.send()
        except RdmaError as error:
            self.error, self.done = error, True
            self.router.waiting.discard(self)
        finally:
            self._busy = False
        return self.done

    def _look_at_the_answer(self) -> None:
        assert self.attempt is not None
        leg, request = self.attempt
        if not request.done:
            return
        try:
            request.wait()
        except RdmaError as error:
            self.router.excuse(leg, error, self._effect)
            self.is_out = False
        else:
            self.done = True

    def finish(self, deadline: float) -> Exchange[None]:
        while not self.advance():
            if self.is_out and self.attempt and not self._busy:
                sent = core_of(self.attempt[1])
                yield from sent.queue.finished(sent, deadline)
                continue
            leg = yield from self.router.wait_for_leg(self._effect, deadline)
            if self.advance() or (self.is_out and not self._busy):
                continue
            if time.monotonic() >= deadline:
                raise TimedOut(f"there was no room on {leg.connection.reporter.name} in time")
            yield (
                leg.connection.association.io[0].tracker,
                min(deadline, deadline_after(_LOOK_AGAIN)),
            )


class MultipathRequest:
    """A `Request` of a `MultipathNamespace`.

    If its path fails, or it had none, `done` and `wait` send it anew. Nothing else does.
    """

    def __init__(self, core: Errand, owner: object) -> None:
        self._core, self._owner = core, owner  # which closes the paths when it is dropped

    @property
    def command(self) -> Command:
        """The command as it was last sent. Raises ValueError if it has not been sent yet."""
        return self._latest().command

    @property
    def queue_id(self) -> int:
        """The queue that it was last sent on. Raises ValueError if it has not been sent yet."""
        return self._latest().queue_id

    @property
    def done(self) -> bool:
        """Whether it has its final answer, or never will. Looks, but does not wait."""
        return self._core.advance()

    @property
    def completion(self) -> Completion | None:
        """The final answer, or None if there is none."""
        return self._latest().completion if self._is_answered() else None

    @property
    def status(self) -> Status | None:
        """The status in the final answer, or None if there is none."""
        return self._latest().status if self._is_answered() else None

    @property
    def result(self) -> int:
        """Dwords 0 and 1 of the final answer. Raises ValueError if there is none."""
        return self._answered().result

    @property
    def data(self) -> bytes:
        """What it read; empty if it failed. Raises ValueError if there is no final answer."""
        return self._answered().data

    @blocking
    def wait(
        self, *, check: bool = True, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Exchange[MultipathRequest]:
        """Wait for the final answer, and return the request. After a timeout, call it again.

        Raises:
            CommandError: the status is not success, and `check` is true.
            NoUsablePath: it could not be sent in time.
            TimedOut: there is no answer yet.
        """
        yield from self._core.finish(deadline_after(timeout))
        error = self._core.error
        if error is not None and (check or not isinstance(error, CommandError)):
            raise error
        return self

    def _is_answered(self) -> bool:
        return self.done and isinstance(self._core.error, CommandError | None)

    def _latest(self) -> Request:
        if self._core.attempt is None:
            raise ValueError("the request has had no path to be sent on")
        return self._core.attempt[1]

    def _answered(self) -> Request:
        if not self._is_answered():
            raise ValueError("the request has no final answer")
        return self._latest()

    def __repr__(self) -> str:
        attempt = self._core.attempt
        if attempt is None:
            return "<MultipathRequest, not sent yet>"
        return f"<Multipath{repr(attempt[1])[1:-1]}, on {attempt[0].connection.reporter.name}>"
