"""The service thread's way to drive an exchange, for one that goes on while the program sleeps."""

from __future__ import annotations

import contextlib
import math
import os
import time

from rdmapy._base import service
from rdmapy._base.event_loop import Timer
from rdmapy._base.waiting import Exchange, Signal
from rdmapy.errors import ClosedError


class Background:
    """Runs `exchange` from the first `wake`. No other may wait on the same signals in this way.

    Any thread may call it, and so may a finalizer or a signal handler. `ended` is notified once
    `done` is true.
    """

    def __init__(self, exchange: Exchange[None], ended: Signal) -> None:
        self._exchange, self._ended = exchange, ended
        self._process = os.getpid()
        self._signal: Signal | None = None
        self._watching = contextlib.ExitStack()
        self._timer: Timer | None = None
        self._cancelled = self.done = False

    def wake(self) -> None:
        """Have the exchange look again."""
        if not self.done and os.getpid() == self._process:
            service.call_later(0, self._step)

    def cancel(self) -> None:
        """Have the exchange closed. Does not wait."""
        self._cancelled = True
        self.wake()

    def _step(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        waits = False
        try:
            waits = not self._cancelled and self._advance()
        finally:
            if not waits:
                self._finish()

    def _advance(self) -> bool:
        if (wait := next(self._exchange, None)) is None:
            return False
        signal, deadline = wait
        # A new signal may have been notified since the exchange looked.
        if not self._watch(signal) or signal.arm():
            deadline = 0
        if deadline != math.inf:
            self._timer = service.call_later(max(deadline - time.monotonic(), 0), self._step)
        return True

    def _watch(self, signal: Signal) -> bool:
        """Returns whether it was being watched already."""
        if signal is self._signal:
            return True
        self._watching.close()
        self._signal = None
        with contextlib.suppress(ClosedError):  # which the exchange will find for itself
            if (fd := self._watching.enter_context(signal.descriptor())) is not None:
                self._watching.callback(service.unwatch, fd)
                service.watch(fd, self._on_readable)
            signal.sleepers.append(self)
            self._watching.callback(signal.sleepers.remove, self)
            self._signal = signal
        return False

    def _on_readable(self) -> None:
        if self._signal is not None:
            self._signal.on_readable()
            self._step()

    def _finish(self) -> None:
        self._signal = None
        try:
            self._watching.close()
            self._exchange.close()
        finally:
            self.done = True
            self._ended.notify()
