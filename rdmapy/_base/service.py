"""The one thread that acts while the program sleeps: on events, and on timers.

Its callbacks are the library's own. They must be short and must not wait.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import logging
import os
import select
import signal
import threading
import time
from collections.abc import Callable

_log = logging.getLogger("rdmapy.service")


class Timer:
    """A callback that is due later."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback: Callable[[], None] | None = callback

    def cancel(self) -> None:
        self.callback = None


class _Service:
    """Takes no lock, because finalizers call it from anywhere."""

    def __init__(self) -> None:
        self.epoll = select.epoll()
        self.readers: dict[int, Callable[[], None]] = {}
        self.new_timers: list[tuple[float, int, Timer]] = []
        self.wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.epoll.register(self.wake_fd, select.EPOLLIN)
        self._timers: list[tuple[float, int, Timer]] = []
        threading.Thread(target=self._serve, name="rdmapy-service", daemon=True).start()

    def _serve(self) -> None:
        # A signal must interrupt the main thread's sleep, not this one.
        faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        while True:
            self._serve_once()

    def _serve_once(self) -> None:
        while self.new_timers:
            heapq.heappush(self._timers, self.new_timers.pop())
        delay = min(max(self._timers[0][0] - time.monotonic(), 0), 3600) if self._timers else None
        for fd, _ in self.epoll.poll(delay):
            if fd == self.wake_fd:
                os.eventfd_read(fd)
            else:
                _call(self.readers.get(fd))
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            _call(heapq.heappop(self._timers)[2].callback)


def _call(callback: Callable[[], None] | None) -> None:
    try:
        if callback is not None:
            callback()
    except Exception:
        _log.exception("a background step failed")


_service: _Service | None = None
_starting = threading.RLock()
_order = itertools.count()


def _started() -> _Service:
    global _service
    with _starting:
        if _service is None:
            _service = _Service()
        return _service


def _forget_after_fork() -> None:
    global _service, _starting
    _service, _starting = None, threading.RLock()


os.register_at_fork(after_in_child=_forget_after_fork)


def watch(fd: int, callback: Callable[[], None]) -> None:
    """Call `callback` whenever `fd` is readable. It may be called when there is nothing to read."""
    service = _service or _started()
    service.readers[fd] = callback
    service.epoll.register(fd, select.EPOLLIN)


def unwatch(fd: int) -> None:
    """Undo `watch`, before `fd` is closed. A call that has begun still finishes."""
    if _service is not None and _service.readers.pop(fd, None) is not None:
        with contextlib.suppress(OSError):
            _service.epoll.unregister(fd)


def call_later(seconds: float, callback: Callable[[], None]) -> Timer:
    service, timer = _service or _started(), Timer(callback)
    service.new_timers.append((time.monotonic() + seconds, next(_order), timer))
    os.eventfd_write(service.wake_fd, 1)
    return timer
