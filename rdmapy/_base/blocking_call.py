"""For calls into the system that take no timeout and ignore Ctrl-C."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from typing import TypeVar

from rdmapy._base.waiting import Exchange, Signal, until
from rdmapy.errors import TimedOut

_T = TypeVar("_T")


def in_own_thread(call: Callable[[], _T], deadline: float, late: str) -> Exchange[_T]:
    """The thread is left behind if the wait is given up, or ends in TimedOut with `late`."""
    results: list[_T] = []
    errors: list[Exception] = []
    finished = Signal()

    def work() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            results.append(call())
        except Exception as error:
            errors.append(error)
        finished.notify()

    thread = threading.Thread(target=work, name="rdmapy-blocking-call", daemon=True)
    thread.start()
    if not (yield from until(lambda: results or errors, finished, deadline)):
        raise TimedOut(late)
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]
