"""The lab's own failures, as opposed to those of the program that it runs."""

from __future__ import annotations

from rdmapy.errors import RdmaError

_CONSOLE_LINES = 40


class LabError(RdmaError):
    """The guest died, or something could not be set up in it.

    Attributes:
        console: what the guest's kernel and QEMU printed, if a guest was running.
    """

    def __init__(self, message: str, *, console: str = "") -> None:
        # A kernel backtrace marks the frames that it merely guesses with "?".
        lines = [line for line in console.splitlines() if line.strip() and " ? " not in line]
        if lines:
            message = "\n".join([f"{message} Its console ended with:", *lines[-_CONSOLE_LINES:]])
        super().__init__(message)
        self.console = console


class LabTimeout(LabError, TimeoutError):
    """The guest was stopped because its time ran out."""
