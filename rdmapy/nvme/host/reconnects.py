"""One reconnect for one fault, however many threads or tasks meet it."""

from __future__ import annotations

import copy
import sys
import threading
import weakref
from collections.abc import Callable

from rdmapy._base.waiting import Exchange, Signal, until
from rdmapy.errors import RdmaError, TimedOut
from rdmapy.nvme.transport import insist


class _Attempt:
    """If it is over with no success and no error, a caller who waited for it takes over."""

    def __init__(self) -> None:
        self.caller = _caller()
        self.over = self.succeeded = False
        self.error: RdmaError | None = None

    def is_over(self) -> bool:
        return self.over


class Reconnects:
    """Of one controller. Each reconnect ends its queues, which would make others reconnect too."""

    def __init__(self) -> None:
        self._told: weakref.WeakSet[object] = weakref.WeakSet()
        self._under_way: dict[None, _Attempt] = {}  # for `setdefault`, which claims in one step
        self._signal = Signal()

    def note_loss(self) -> None:
        """The caller is about to be told that the controller is lost."""
        self._told.add(_caller())

    def run(
        self,
        steps: Callable[[], Exchange[None]],
        deadline: float,
        *,
        restored: Callable[[], bool] | None = None,
    ) -> Exchange[None]:
        """Take `steps` once no one else does.

        With `restored`, the outcome of those under way will do instead. A caller who was told of a
        loss then also takes no steps if `restored()`.
        """
        mine, shares = _Attempt(), restored is not None
        try:
            is_my_turn = yield from self._await_turn(mine, shares, deadline)
            if is_my_turn and not (restored and mine.caller in self._told and restored()):
                yield from steps()
                mine.succeeded = True
        except RdmaError as error:
            if not isinstance(error, TimedOut):  # others may have more time
                mine.error = copy.copy(error)  # with no traceback, which would refer back here
            raise
        finally:
            insist(self._finish, mine)
        self._told.discard(mine.caller)

    def _await_turn(self, mine: _Attempt, shares: bool, deadline: float) -> Exchange[bool]:
        """False if it `shares` the success of another attempt instead."""
        # The same caller is a signal handler, which cannot wait for what it has interrupted.
        while (other := self._under_way.setdefault(None, mine)).caller is not mine.caller:
            if not (yield from until(other.is_over, self._signal, deadline)):
                raise TimedOut("the reconnect that was under way did not finish in time")
            if shares and other.error is not None:
                raise copy.copy(other.error)
            if shares and other.succeeded:
                return False
        return True

    def _finish(self, attempt: _Attempt) -> None:
        if self._under_way.get(None) is attempt:
            del self._under_way[None]
        attempt.over = True
        self._signal.notify()


def _caller() -> object:
    """The running task, or else the thread."""
    asyncio = sys.modules.get("asyncio")
    try:
        task = asyncio and asyncio.current_task()
    except (RuntimeError, AttributeError):  # no loop runs here, or asyncio is still being imported
        task = None
    return task or threading.current_thread()
