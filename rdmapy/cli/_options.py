"""What the commands that measure have in common: seconds as an option, and being stopped."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import click

_A_YEAR = 365 * 86400


class Seconds(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """Unlike `click.FloatRange`, it refuses nan."""

    name = "seconds"

    def __init__(self, *, zero: bool = False) -> None:
        self._zero = zero

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        with contextlib.suppress(ValueError):
            seconds = float(value)
            if 0 < seconds <= _A_YEAR or (self._zero and seconds == 0):
                return seconds
        least = "from 0" if self._zero else "above 0"
        raise click.BadParameter(f"{value!r} is not a number of seconds {least}, up to a year")


@contextlib.contextmanager
def until_stopped() -> Iterator[None]:
    """Ctrl-C or SIGTERM ends the block quietly, so that a summary can follow."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        with contextlib.suppress(KeyboardInterrupt):
            yield
