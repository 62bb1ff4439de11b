"""Exchanges, and the blocking way to drive them. `rdmapy.aio` has the other way.

An exchange is a generator that checks for what it needs, and yields a signal and a deadline when it
has to wait. It may be resumed early, so it checks again; it raises its own time-out. Ctrl-C and
cancellation reach it as GeneratorExit.
"""

from __future__ import annotations

import contextlib
import math
import os
import select
import threading
import time
from collections.abc import Callable, Generator
from typing import Protocol, TypeAlias, TypeVar

_T = TypeVar("_T")

# A signal that lands just before a sleep, or on another thread, does not end the sleep.
_LONGEST_SLEEP = 0.25


class Sleeper(Protocol):
    def wake(self) -> None: ...


class Signal:
    """Something to wait on. Whoever changes what a waiter checks calls `notify` afterwards."""

    def __init__(self) -> None:
        self.sleepers: list[Sleeper] = []

    def notify(self) -> None:
        """Wake every waiter. Safe in any thread, a finalizer or a signal handler."""
        for sleeper in self.sleepers[:]:
            sleeper.wake()

    def sleep(self, wake_fd: int, milliseconds: int) -> None:
        """Block until `wake_fd` is written to, or for that long, or less."""
        sleep_on(wake_fd, None, milliseconds)

    def descriptor(self) -> contextlib.AbstractContextManager[int | None]:
        """For an event loop: a descriptor to watch as well, kept open inside the context."""
        return contextlib.nullcontext()

    def arm(self) -> bool:
        """For an event loop, before it sleeps. True means that there is news already."""
        return False

    def on_readable(self) -> None:
        """For an event loop, when the descriptor has become readable."""


Exchange: TypeAlias = Generator[tuple[Signal, float], None, _T]


def sleep_on(wake_fd: int, other_fd: int | None, milliseconds: int) -> None:
    poller = select.poll()
    poller.register(wake_fd, select.POLLIN)
    if other_fd is not None:
        poller.register(other_fd, select.POLLIN)
    if (wake_fd, select.POLLIN) in poller.poll(milliseconds):
        with contextlib.suppress(BlockingIOError):  # a wait in a signal handler got there first
            os.eventfd_read(wake_fd)


def deadline_after(timeout: float | None) -> float:
    """When a wait of `timeout` seconds ends, on the monotonic clock."""
    if timeout is None:
        return math.inf
    try:
        if timeout >= 0:
            return time.monotonic() + timeout
    except TypeError:
        raise TypeError(f"timeout must be seconds or None, not {timeout!r}") from None
    raise ValueError(f"timeout must not be negative, but is {timeout!r}")


def until(ready: Callable[[], object], signal: Signal, deadline: float) -> Exchange[bool]:
    """Wait until `ready()` is true. Returns False if the deadline comes first."""
    while not ready():
        if time.monotonic() >= deadline:
            return False
        yield signal, deadline
    return True


def pause(deadline: float) -> Exchange[None]:
    yield from until(lambda: False, Signal(), deadline)


class _ThreadSleeper:
    __slots__ = ("fd", "thread")

    def __init__(self) -> None:
        self.fd = -1
        self.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.thread = threading.get_ident()

    def wake(self) -> None:
        if self.thread != threading.get_ident():
            os.eventfd_write(self.fd, 1)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)


class _PerThread(threading.local):
    sleeper: _ThreadSleeper | None = None


_per_thread = _PerThread()
os.register_at_fork(after_in_child=lambda: setattr(_per_thread, "sleeper", None))


def run(exchange: Exchange[_T]) -> _T:
    """Drive `exchange` to its end, blocking this thread."""
    watched = sleeper = None
    try:
        while True:
            signal, deadline = next(exchange)
            if sleeper is None:
                sleeper = _per_thread.sleeper = _per_thread.sleeper or _ThreadSleeper()
            if signal is watched:
                seconds = min(deadline - time.monotonic(), _LONGEST_SLEEP)
                if seconds > 0:
                    signal.sleep(sleeper.fd, int(seconds * 1000) + 1)
                continue
            # A notification may have come since the exchange looked, so it looks once more.
            if watched is not None:
                watched.sleepers.remove(sleeper)
            watched = signal
            signal.sleepers.append(sleeper)
    except StopIteration as finished:
        result: _T = finished.value
        return result
    except BaseException:
        exchange.close()
        if watched is not None:
            watched.notify()  # we may have taken an event that was meant for another waiter
        raise
    finally:
        if watched is not None and sleeper is not None and sleeper in watched.sleepers:
            watched.sleepers.remove(sleeper)
