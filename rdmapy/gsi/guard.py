"""A lock that also keeps out the signal handlers of the thread that holds it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

from rdmapy.verbs.handle import Handle

_T = TypeVar("_T")


class Reentered(RuntimeError):
    """A signal handler or a finalizer has called the port in the middle of a step."""


class Guard:
    """What only reads can hold `lock` itself, and is then never refused."""

    def __init__(self, handle: Handle) -> None:
        self.lock = threading.RLock()
        self._handle = handle
        self._busy = False

    def run(self, step: Callable[..., _T], *arguments: object) -> _T:
        """Not a context manager, since an interrupt can skip an `__exit__` written in Python."""
        if self._handle.closed:  # after a fork, the lock's holder may be gone
            raise self._handle.closed_error()
        with self.lock:
            if self._handle.closed:
                raise self._handle.closed_error()
            if self._busy:
                raise Reentered(
                    f"the {self._handle.name} is in the middle of a call that this one interrupted"
                )
            try:
                self._busy = True
                return step(*arguments)
            finally:
                self._busy = False
