"""Keep-alives, which the service thread sends while the script sleeps."""

from __future__ import annotations

import contextlib
import time

from rdmapy._base import service
from rdmapy.errors import RdmaError
from rdmapy.nvme.host.request import Request
from rdmapy.nvme.transport.queue_core import Capsule, QueueCore
from rdmapy.nvme.wire import admin

# Three in each period, so that one which is late does no harm.
_PER_PERIOD = 3
_RETRY_SECONDS = 0.005


class KeepAlive:
    """Runs until its queue ends, and ends the queue if the target stays silent for `period`."""

    def __init__(self, core: QueueCore, period: float) -> None:
        self._core, self._period = core, period
        self._capsule = Capsule.of(admin.keep_alive())
        self._request: Request | None = None
        self.paused = False
        self._timer = service.call_later(period / _PER_PERIOD, self._tick)
        core.session.on_end.append(self._stop)

    def resume(self) -> None:
        self.paused = False
        service.call_later(0, self._catch_up)  # the target's timer has been running meanwhile

    def _catch_up(self) -> None:
        self._timer.cancel()
        self._tick()

    def _stop(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        if self._core.connected:
            delay = self._period / _PER_PERIOD if self._try_step() else _RETRY_SECONDS
            self._timer = service.call_later(delay, self._tick)

    def _try_step(self) -> bool:
        if not self._core.lock.acquire(blocking=False):  # the service thread must not wait
            return False
        try:
            with contextlib.suppress(RdmaError):  # the queue has ended, and its users will hear
                self._step()
        finally:
            self._core.lock.release()
        return True

    def _step(self) -> None:
        core, last = self._core, self._request
        if last is not None:
            if not last.done:
                if time.monotonic() - last._entry.started >= self._period:
                    core.history.append(last._entry)
                    core.end(f"the target did not answer a keep-alive in {self._period:g} s")
                return
            if last.status:  # good ones would soon be all that the history shows
                core.history.append(last._entry)
            self._request = None
        if not self.paused:
            self._request = core.submit(self._capsule, reserved=True)
