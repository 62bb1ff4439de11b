"""What the rules that matched a command have decided for it."""

from __future__ import annotations

from collections.abc import Callable

from rdmapy.nvme.wire.completion import Completion

DO_NOT_RETRY = 0x4000  # as a bit of a status


class Plan:
    """Filled in by the rules, and followed by the command's task.

    Attributes:
        failure: the status and result to answer with, instead of carrying the command out.
        data_edits: each changes the data in place. It also gets the block size, or 0.
        completion_edit: turns the completion into the bytes to send instead.
        gates: how many things the answer still waits for: the command's own work, holds, a delay.
        release: opens one gate. Safe in any thread.
        held_in: the tables of the rules that hold it.
    """

    def __init__(self, release: Callable[[Plan], None]) -> None:
        self.disconnect = self.drop = self.twice = False
        self.failure: tuple[int, int] | None = None
        self.data_edits: list[Callable[[memoryview, int], None]] = []
        self.completion_edit: Callable[[Completion], bytes] | None = None
        self.delay = 0.0
        self.gates = 1
        self.release = release
        self.held_in: list[dict[Plan, None]] = []

    def forget(self) -> None:
        for held in self.held_in:
            held.pop(self, None)
