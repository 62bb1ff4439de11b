"""The way from the test's threads to the target's, which may or may not be running."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from rdmapy._base.waiting import run, until

if TYPE_CHECKING:
    from rdmapy.nvme.target.server import Server


class Runner:
    def __init__(self) -> None:
        self.servers: list[Server] = []  # the one that runs, if any
        self._process = os.getpid()

    def tell(self, errand: Callable[[Server], object]) -> None:
        """Have the target's thread do this soon, if it runs."""
        for server in self.servers[:]:
            server.loop.call_soon(functools.partial(errand, server))

    def ask(self, errand: Callable[[Server], object]) -> bool:
        """The same, but wait, and raise what it raises. False if the thread does not run."""
        if os.getpid() != self._process:
            return False
        return any(self._ask(server, errand) for server in self.servers[:])

    def _ask(self, server: Server, errand: Callable[[Server], object]) -> bool:
        if server.loop.is_current:
            errand(server)
            return True
        outcome: list[Exception | None] = []

        def attempt() -> None:
            try:
                errand(server)
            except Exception as error:
                outcome.append(error)
            else:
                outcome.append(None)
            server.progress.notify()

        server.loop.call_soon(attempt)
        run(until(lambda: outcome or not server.running, server.progress, math.inf))
        if outcome and (failure := outcome[0]) is not None:
            raise failure
        return bool(outcome)

    def catch_up(self) -> None:
        """Wait until the thread has done what it was told so far."""
        self.ask(lambda server: None)
