"""The one thread that acts while the program sleeps: on events, and on timers.

Its callbacks are the library's own. They must be short and must not wait. Nothing here takes a
lock, because finalizers call it from anywhere.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable

from rdmapy._base.event_loop import EventLoop, Timer

_log = logging.getLogger("rdmapy.service")

_NAME = "rdmapy-service"
# A dictionary for its `setdefault`: of two loops made at once, one is dropped before it starts.
_loops: dict[str, EventLoop] = {}
os.register_at_fork(after_in_child=_loops.clear)


def _report(error: Exception) -> None:
    _log.error("a background step failed", exc_info=error)


def _started() -> EventLoop:
    loop = _loops.get(_NAME) or _loops.setdefault(_NAME, EventLoop(_NAME, _report))
    loop.start(loop.run)
    return loop


def watch(fd: int, callback: Callable[[], None]) -> None:
    """Call `callback` whenever `fd` is readable. It may be called when there is nothing to read."""
    _started().watch(fd, callback)


def unwatch(fd: int) -> None:
    """Undo `watch`, before `fd` is closed. A call that has begun still finishes."""
    if loop := _loops.get(_NAME):
        loop.unwatch(fd)


def call_later(seconds: float, callback: Callable[[], None]) -> Timer:
    return _started().call_later(seconds, callback)
