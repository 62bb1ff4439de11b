"""A thread that waits for descriptors, timers and calls from other threads.

It takes no lock that its callers could hold, so finalizers and signal handlers can use it. Whatever
interrupts a call, repeating that call finishes it.
"""

from __future__ import annotations

import _thread
import collections
import contextlib
import functools
import heapq
import itertools
import os
import select
import signal
import threading
import time
from collections.abc import Callable

from rdmapy._base.checks import ignoring_system_errors
from rdmapy._base.waiting import Waker

_LONGEST_SLEEP = 3600.0
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


class Timer:
    """A callback that is due later."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class EventLoop:
    """Any thread may call it, except for `run`. `report` gets what a callback raises."""

    def __init__(self, name: str, report: Callable[[Exception], object]) -> None:
        self.stopping = False
        self._name, self._report = name, report
        self._waker, self._epoll = Waker(), select.epoll()
        self._epoll.register(self._waker.fd, select.EPOLLIN)
        self._readers: dict[int, Callable[[], object]] = {}
        self._calls: collections.deque[Callable[[], object]] = collections.deque()
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._started = False
        self._threads: list[threading.Thread] = []  # only the first runs
        self._running = threading.Lock()
        self._ident: int | None = None

    def watch(self, fd: int, callback: Callable[[], object]) -> None:
        """Call `callback` whenever `fd` is readable, and perhaps when it is not."""
        self._readers[fd] = callback
        with contextlib.suppress(FileExistsError):
            self._epoll.register(fd, select.EPOLLIN)

    def unwatch(self, fd: int) -> None:
        """Undo `watch`, before `fd` is closed. A call that has begun still finishes."""
        if fd in self._readers:
            with ignoring_system_errors():
                self._epoll.unregister(fd)
            self._readers.pop(fd, None)

    def call_soon(self, callback: Callable[[], object]) -> None:
        self._calls += (callback,)  # no call, so no signal handler comes before the wake-up
        os.eventfd_write(self._waker.fd, 1)

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(callback)
        entry = time.monotonic() + seconds, next(self._order), timer
        self.call_soon(functools.partial(heapq.heappush, self._timers, entry))
        return timer

    def start(self, main: Callable[[], object]) -> None:
        """Have the loop's thread call `main`, which calls `run`. Only the first start counts."""
        if not self._started:
            # Thread.start takes locks and waits, so it is left to a thread that nothing interrupts.
            _thread.start_new_thread(self._start_thread, (main,))
            self._started = True

    def stop(self) -> None:
        """Does not wait."""
        self.stopping = True
        os.eventfd_write(self._waker.fd, 1)

    @property
    def is_current(self) -> bool:
        """Whether the caller is on the loop's thread."""
        return self._ident == threading.get_ident()

    def has_events(self) -> bool:
        """Whether anything waits for its turn. Other threads get the GIL meanwhile."""
        timers = self._timers
        due = timers and timers[0][0] <= time.monotonic()
        return bool(self._epoll.poll(0, 1) or self._calls or due)

    def join(self) -> None:
        """After `stop`, wait for `main` to return. One that has yet to begin sees `stopping`."""
        with self._running:  # an interrupted Thread.join may take a live thread for a dead one
            pass
        if self._threads and self._threads[0].is_alive():
            self._threads[0].join()

    def run(self) -> None:
        """Serve until `stop`."""
        poll, readers, timers = self._epoll.poll, self._readers, self._timers
        make_calls = self._make_calls
        while not self.stopping:
            # Taken first, so that what was readable in time is served before a timer fires.
            now = time.monotonic()
            left = timers[0][0] - now if timers else _LONGEST_SLEEP
            for fd, _ in poll(_LONGEST_SLEEP if left > _LONGEST_SLEEP else left if left > 0 else 0):
                try:
                    readers.get(fd, make_calls)()
                except Exception as error:
                    self._report(error)
            while timers and timers[0][0] <= now:
                self._call(heapq.heappop(timers)[2].callback)

    def _start_thread(self, main: Callable[[], object]) -> None:
        # The new thread inherits this. A signal must interrupt the main thread's sleep, not ours.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        thread = threading.Thread(target=self._main, args=(main,), name=self._name, daemon=True)
        self._threads.append(thread)
        if self._threads[0] is thread:
            try:
                thread.start()
            except RuntimeError:  # no more threads are to be had, but this one will do
                thread.run()

    def _main(self, main: Callable[[], object]) -> None:
        with self._running:
            try:
                self._ident = threading.get_ident()
                main()
            finally:
                self._ident = None
                self._epoll.close()
                self._calls.clear()
                self._timers.clear()

    def _make_calls(self) -> None:
        self._waker.clear()
        for _ in range(len(self._calls)):  # those that they add wait for the descriptors' turn
            self._call(self._calls.popleft())

    def _call(self, callback: Callable[[], object] | None) -> None:
        try:
            if callback is not None:
                callback()
        except Exception as error:
            self._report(error)
