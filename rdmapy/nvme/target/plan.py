"""What the rules that matched a command have decided for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from rdmapy.nvme.transport.link import Data
from rdmapy.nvme.wire.completion import Completion

if TYPE_CHECKING:
    from rdmapy.nvme.target.fused import Pair
    from rdmapy.nvme.target.rules import RuleCore
    from rdmapy.nvme.target.task import Task

DO_NOT_RETRY = 0x4000  # as a bit of a status


class Plan:
    """Filled in by the rules, and followed by the command's task.

    Attributes:
        failure: the status and result to answer with, instead of carrying the command out.
        response: is called instead of carrying the command out, and answers it with `result`.
        pair: the two fused commands that it is one of.
        data_edits: each changes the data in place.
        completion_edit: turns the completion into the bytes to send instead.
        outcome: the status and result, once the command's work is done.
        holders: the rules that hold its answer. That also waits until `delay` is 0.
        blockers: the rules that keep it from being carried out. `work` is then what it has to do.
        release: has its queue look at it again. Safe in any thread, and any number of times.
    """

    def __init__(self, release: Callable[[Plan], None]) -> None:
        self.disconnect = self.drop = self.twice = False
        self.failure: tuple[int, int] | None = None
        self.response: Callable[[Task], None] | None = None
        self.result = 0
        self.pair: Pair | None = None
        self.data_edits: list[Callable[[memoryview], None]] = []
        self.completion_edit: Callable[[Completion], bytes] | None = None
        self.outcome: tuple[int, int] | None = None
        self.delay = 0.0
        self.holders: set[RuleCore] = set()
        self.blockers: set[RuleCore] = set()
        self.work: Callable[[], object] | None = None
        self.watchers: list[RuleCore] = []  # those that count it only once it has arrived whole
        self.release = release

    @property
    def decision(self) -> object:
        """What takes the place of carrying the command out, if anything does."""
        return self.failure or self.response

    def edited(self, data: Data) -> memoryview:
        view = memoryview(bytearray(data) if self.data_edits else data)
        for edit in self.data_edits:
            edit(view)
        return view

    def arrive(self) -> None:
        """Nothing more of the command will come from the host."""
        while self.watchers:
            self.watchers.pop().count_arrival()

    def forget(self) -> None:
        self.arrive()
        for rule in self.holders | self.blockers:
            rule.held.pop(self, None)
