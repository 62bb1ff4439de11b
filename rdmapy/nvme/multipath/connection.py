"""One controller's time as a path, and the writes that it may still carry out afterwards.

A reconnect makes a new connection, so one that is lost stays lost.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

from rdmapy._base import service
from rdmapy._base.core import core_of
from rdmapy._base.waiting import Exchange
from rdmapy.errors import QueueFull
from rdmapy.nvme.host.controller import Controller
from rdmapy.nvme.host.errors import CommandError
from rdmapy.nvme.host.namespace import Namespace
from rdmapy.nvme.host.queue_core import Sent
from rdmapy.nvme.multipath.events import PathEvent, PathEventKind, Reporter
from rdmapy.nvme.transport import quiet
from rdmapy.nvme.wire.ana import ANAState
from rdmapy.nvme.wire.identify import CTRATT_TRAFFIC_KEEPS_ALIVE

_P = ParamSpec("_P")
_T = TypeVar("_T")

_LOOK_AGAIN = 0.1


class Identity(NamedTuple):
    """Two controllers show the same blocks only if they agree on this."""

    identifiers: tuple[object, ...]
    layout: tuple[int, int]  # the block size and the protection


class Leg:
    """A namespace as one connection reaches it.

    Attributes:
        unprotected: the same, with any protection information taken for data.
    """

    def __init__(self, connection: Connection, namespace: Namespace, identity: Identity) -> None:
        self.connection, self.namespace, self.identity = connection, namespace, identity
        self.core, self.unprotected = core_of(namespace), self


class Connection:
    """The service thread fills in what the controller shows, and any thread reads it.

    Attributes:
        legs: by namespace id.
        problems: for each namespace that was asked for and has no leg, the reason.
        states: the ANA state of each leg, if the controller has ANA.
        failures: the namespaces whose I/O has just failed here, and so goes elsewhere for a moment.
        asked, answered: how often the namespaces were to be identified anew, and have been.
        is_a_path: it has been put to use and not closed, so its end is an event.
        holding_since: when it began to hold back the writes of other paths, if it does.
        loss: when it was lost, and why.
    """

    def __init__(self, controller: Controller, reporter: Reporter) -> None:
        self.controller, self.reporter, self._board = quiet(controller), reporter, reporter.board
        self.association = core_of(controller).association
        self.legs: dict[int, Leg] = {}
        self.problems: dict[int, Exception] = {}
        self.states: dict[int, ANAState] = {}
        self.failures: dict[int, str] = {}
        self.asked, self.answered = 1, 0
        self.wake: Callable[[], None] = lambda: None
        self.is_a_path = False
        self.holding_since: float | None = None
        self._loss: tuple[float, str] | None = None
        self._writers = self._abandoned = self._settled = 0
        self._submitted: list[Sent] = []

    # Its end

    @property
    def loss(self) -> tuple[float, str] | None:
        if self._loss is None and not self.association.connected:
            self.end("its controller was closed")
        return self._loss

    def end(self, reason: str) -> None:
        """`reason` counts only if no queue has ended for another. This may be repeated."""
        admin, board = self.association.admin, self._board
        if not admin.session.handle.inherited:
            admin.end(reason)
            admin.end_family()
        loss = time.monotonic(), admin.session.ended or reason
        events = self._events_of_loss(loss[1]) if self.is_a_path else []
        if self._loss is None:
            self._loss, board.unsettled[self], board.chosen = loss, None, {}
            board.events += events
        else:
            events = []
        board.changed(events)
        self.wake()

    def _events_of_loss(self, reason: str) -> list[PathEvent]:
        events = [self.reporter.event(PathEventKind.LOST, f"lost: {reason}")]
        if self.has_unanswered_writes and (seconds := self.quiesce_time):
            why = "since the controller may still carry out one that it has not answered"
            text = f"writes wait {seconds:g} s, {why}"
            events.append(self.reporter.event(PathEventKind.WRITES_HELD, text))
        return events

    def retire(self) -> None:
        """Free the queues. Calls that are still on their way go on hearing `Disconnected`."""
        if any(queue.owner is not None for queue in self.association.io):
            service.call_later(_LOOK_AGAIN, self.retire)  # a load is taking stock of its commands
        else:
            self.association.close(replaced=True)
            for connection in list(self._board.unsettled):  # there may never be a write to do it
                if connection.loss is not None:
                    connection.settle()

    def look_again(self) -> int:
        """Have the namespaces and their states read anew. `answered` reaches the result then."""
        self.asked += 1
        turn = self.asked
        self.wake()
        return turn

    def note_failure(self, nsid: int, how: str) -> None:
        if nsid not in self.failures:
            self.reporter.report(PathEventKind.IO_FAILED, how, nsid)
        self.failures[nsid] = how
        self._board.changed()
        self.wake()

    # Writes. A signal handler can run only at a call, so none keeps a failure from its record.

    def changing(self, call: Callable[_P, _T], *arguments: _P.args, **options: _P.kwargs) -> _T:
        """Make a call that may change the namespace."""
        self._writers += 1
        try:
            return call(*arguments, **options)
        except BaseException as error:
            harmless = False
            try:
                harmless = self._leaves_nothing_out(error)
            finally:
                if not harmless:
                    self._abandoned += 1
                    self._board.unsettled[self] = None
            raise
        finally:
            self._writers -= 1

    def changing_by(self, exchange: Exchange[_T]) -> Exchange[_T]:
        """`changing`, for an exchange."""
        self._writers += 1
        try:
            return (yield from exchange)
        except BaseException as error:
            harmless = False
            try:
                harmless = self._leaves_nothing_out(error)
            finally:
                if not harmless:
                    self._abandoned += 1
                    self._board.unsettled[self] = None
            raise
        finally:
            self._writers -= 1

    def _leaves_nothing_out(self, error: BaseException) -> bool:
        """A refusal waits for the other parts of its call, which end too if their queue does."""
        is_refusal = isinstance(error, CommandError | QueueFull)
        return is_refusal and all(queue.is_usable for queue in self.association.io)

    def follow(self, sent: Sent) -> None:
        """Inside `changing`: this write goes on after the call."""
        self._submitted.append(sent)
        while self._submitted[:1] and (oldest := self._submitted[0]).answer:
            if self._submitted and self._submitted[0] is oldest:  # or another thread was here
                del self._submitted[0]

    @property
    def has_unanswered_writes(self) -> bool:
        unanswered = any(not sent.answer for sent in self._submitted[:])
        return unanswered or self._writers > 0 or self._abandoned > self._settled

    @property
    def quiesce_time(self) -> float | None:
        """How long after a loss the controller may go on with commands. None if nothing says.

        The controller notices at most two keep-alive times later, or three if any traffic restarts
        its timer, and may then take CQT to stop.
        """
        if self._board.quiesce_time is not None:
            return self._board.quiesce_time
        info, keep_alive = self.association.info, self.controller.keep_alive
        if keep_alive is None:
            return None
        return (3 if info.ctratt & CTRATT_TRAFFIC_KEEPS_ALIVE else 2) * keep_alive + info.cqt / 1000

    def quiet_at(self) -> float:
        """When a write elsewhere can no longer be overtaken from here, or when to ask again."""
        abandoned = self._abandoned
        if self.loss is None:
            for queue in self.association.io:
                queue.pump()
            if any(queue.outstanding for queue in self.association.io):
                return time.monotonic() + _LOOK_AGAIN if abandoned > self._settled else 0
        if (loss := self.loss) is None:
            self._settled = abandoned
            return 0
        if not self.has_unanswered_writes:
            return 0
        seconds = self.quiesce_time
        return loss[0] + (self.association.info.cqt / 1000 if seconds is None else seconds)

    def settle(self) -> None:
        """Once it is lost, or `quiet_at` has passed. A write that may land keeps it unsettled."""
        self.holding_since = None
        unsettled, lost = self._board.unsettled, self.loss is not None
        is_over = lost and self.quiet_at() <= time.monotonic()
        if self in unsettled and (is_over or (not self._loss and self._abandoned == self._settled)):
            del unsettled[self]
