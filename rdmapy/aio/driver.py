"""The asyncio way to drive an exchange. `rdmapy._base.waiting` has the blocking way."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator
from typing import TypeVar

from rdmapy._base.waiting import Exchange, Signal

_T = TypeVar("_T")


class _Sleeper:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.woken = False
        self._future: asyncio.Future[None] | None = None

    def wake(self) -> None:
        woken, self.woken = self.woken, True
        if not woken and self._future is not None:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                self.loop.call_soon_threadsafe(self.resume)

    def resume(self) -> None:
        self.woken = True
        if self._future is not None and not self._future.done():
            self._future.set_result(None)

    async def sleep(self, deadline: float) -> None:
        self._future = self.loop.create_future()
        timer = None
        try:
            if self.woken:
                self.loop.call_soon(self.resume)  # other tasks get their turn even so
            elif deadline != math.inf:
                timer = self.loop.call_later(deadline - time.monotonic(), self.resume)
            await self._future
        finally:
            self._future = None
            if timer is not None:
                timer.cancel()


# A loop takes one callback for a descriptor, so the tasks that wait on a signal share it.
_watchers: dict[tuple[asyncio.AbstractEventLoop, Signal], list[_Sleeper]] = {}


def _on_readable(signal: Signal, sleepers: list[_Sleeper]) -> None:
    signal.on_readable()
    for sleeper in sleepers:
        sleeper.resume()


@contextlib.contextmanager
def _watching(signal: Signal, sleeper: _Sleeper) -> Iterator[None]:
    loop = sleeper.loop
    with signal.descriptor() as fd:
        sleepers = _watchers.setdefault((loop, signal), [])
        sleepers.append(sleeper)
        signal.sleepers.append(sleeper)
        try:
            if fd is not None and len(sleepers) == 1:
                loop.add_reader(fd, _on_readable, signal, sleepers)
            yield
        except BaseException:
            signal.notify()  # we may have taken an event that was meant for another waiter
            raise
        finally:
            signal.sleepers.remove(sleeper)
            sleepers.remove(sleeper)
            if not sleepers:
                del _watchers[loop, signal]
                if fd is not None:
                    loop.remove_reader(fd)


async def drive(exchange: Exchange[_T]) -> _T:
    """Drive `exchange` to its end. Cancelling closes it."""
    try:
        signal, deadline = next(exchange)
        sleeper = _Sleeper(asyncio.get_running_loop())
        while True:
            watched = signal
            with _watching(watched, sleeper):
                # A notification may have come since the exchange looked, so it looks once more.
                while True:
                    sleeper.woken = False
                    try:
                        signal, deadline = next(exchange)
                    except StopIteration as finished:
                        late: _T = finished.value
                        return late
                    if signal is not watched:
                        break
                    if signal.arm():  # not `|=`, which would undo a wake-up during the call
                        sleeper.woken = True
                    await sleeper.sleep(deadline)
    except StopIteration as finished:
        result: _T = finished.value
        return result
    finally:
        exchange.close()
