"""Keep-alives, which the service thread sends while the script sleeps."""

from __future__ import annotations

import contextlib
import time

from rdmapy._base import service
from rdmapy.errors import RdmaError
from rdmapy.nvme.host.queue_core import QueueCore, Sent
from rdmapy.nvme.transport.capsule import RESERVED, Capsule
from rdmapy.nvme.wire import admin

# Three in each period, so that one which is late does no harm.
_PER_PERIOD = 3


class KeepAlive:
    """Runs until its queue ends, and ends the queue if the target stays silent for `period`."""

    def __init__(self, core: QueueCore, period: float) -> None:
        self._core, self._period = core, period
        self._capsule = Capsule.of(admin.keep_alive(), RESERVED)
        self._last: Sent | None = None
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
            with contextlib.suppress(RdmaError):  # the queue has ended, and its users will hear
                self._step()
            self._timer = service.call_later(self._period / _PER_PERIOD, self._tick)

    def _step(self) -> None:
        core, last = self._core, self._last
        if last is not None:
            core.pump()
            if not last.done:
                if time.monotonic_ns() - last.started >= self._period * 1e9:
                    core.remember(last)
                    core.end(f"the target did not answer a keep-alive in {self._period:g} s")
                return
            if last.answer and not last.succeeded:  # good ones would soon fill the history
                core.remember(last)
            self._last = None
        if not self.paused:
            self._last = core.submit(self._capsule)
