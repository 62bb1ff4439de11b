"""Stamps what a load writes, and judges what it reads."""

from __future__ import annotations

import itertools
import time

from rdmapy.nvme.load.stamp import BadBlock, check_blocks, stamper

_MOST_BAD_BLOCKS = 1024


class Verifier:
    """Slot n of a load has the nth run of `size` bytes in its memory.

    Args:
        starts: the LBAs at which the load's commands may begin.
        expect_stamps: judge also the blocks that this load has not written, by any generation.

    Attributes:
        written: the generation at each start whose last write succeeded.
    """

    def __init__(
        self,
        starts: range,
        block_size: int,
        *,
        expect_stamps: bool = False,
        written: dict[int, int] | None = None,
    ) -> None:
        self._starts, self._block_size, self._expect_stamps = starts, block_size, expect_stamps
        self._size = starts.step * block_size
        self._stamper = stamper(block_size)
        self._zeros = bytes(self._size)
        # From the clock, so that what an earlier load left is stale.
        self._generations = itertools.count(time.time_ns())
        self._busy: set[int] = set()
        self._slots: list[memoryview] = []
        self._doing: dict[int, tuple[int, int | None]] = {}
        self.written = {} if written is None else written
        self.verified_blocks = 0
        self.bad_blocks: list[BadBlock] = []

    def use(self, memory: memoryview) -> None:
        """Commands in any earlier memory are forgotten."""
        self._busy.clear()
        self._doing.clear()
        self._slots = [memory[at : at + self._size] for at in range(0, len(memory), self._size)]

    def before(self, slot: int, lba: int, writes: int) -> int:
        """Returns the LBA to use: commands that overlap have no defined outcome, so it may move."""
        starts, busy = self._starts, self._busy
        while lba in busy:
            lba = lba + starts.step if lba + starts.step < starts.stop else starts.start
        busy.add(lba)
        generation = None
        if writes:
            generation = next(self._generations)
            self.written.pop(lba, None)
            self._stamper.fill(self._slots[slot], lba, generation)
        else:
            self._slots[slot][:] = self._zeros  # or a read that brought nothing could pass
        self._doing[slot] = lba, generation
        return lba

    def after(self, slot: int, succeeded: int) -> bool:
        """Returns whether the load may go on."""
        lba, generation = self._doing.pop(slot)
        self._busy.remove(lba)
        if not succeeded:
            return False
        if generation is not None:
            self.written[lba] = generation
        elif (expected := self.written.get(lba)) is not None or self._expect_stamps:
            self.verified_blocks += self._starts.step
            if not self._stamper.matches(data := self._slots[slot], lba, expected):
                bad = check_blocks(data, lba=lba, generation=expected, block_size=self._block_size)
                self.bad_blocks += bad[: _MOST_BAD_BLOCKS - len(self.bad_blocks)]
        return not self.bad_blocks
