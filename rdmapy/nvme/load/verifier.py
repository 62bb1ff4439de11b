"""Stamps what a load writes, and judges what it reads."""

from __future__ import annotations

import itertools
import time

from rdmapy.nvme.load.stamp import BadBlock, check_blocks, stamp_blocks
from rdmapy.nvme.wire.opcodes import IOOpcode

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
        self._zeros = bytes(self._size)
        # From the clock, so that what an earlier load left is stale.
        self._generations = itertools.count(time.time_ns())
        self._busy: set[int] = set()
        self._doing: dict[int, tuple[int, int | None]] = {}
        self.written = {} if written is None else written
        self.verified_blocks = 0
        self.bad_blocks: list[BadBlock] = []

    def before(self, memory: memoryview, slot: int, lba: int, opcode: int) -> int:
        """Returns the LBA to use: commands that overlap have no defined outcome, so it may move."""
        starts = self._starts
        while lba in self._busy:
            lba = lba + starts.step if lba + starts.step < starts.stop else starts.start
        self._busy.add(lba)
        data, generation = memory[slot * self._size : (slot + 1) * self._size], None
        if opcode == IOOpcode.WRITE:
            generation = next(self._generations)
            self.written.pop(lba, None)
            stamp_blocks(data, lba=lba, generation=generation, block_size=self._block_size)
        else:
            data[:] = self._zeros  # or a read that brought nothing could pass
        self._doing[slot] = lba, generation
        return lba

    def after(self, memory: memoryview, slot: int, *, succeeded: bool) -> None:
        lba, generation = self._doing.pop(slot)
        self._busy.remove(lba)
        if not succeeded:
            return
        if generation is not None:
            self.written[lba] = generation
        elif self._expect_stamps or lba in self.written:
            data = memory[slot * self._size : (slot + 1) * self._size]
            bad = check_blocks(
                data, lba=lba, generation=self.written.get(lba), block_size=self._block_size
            )
            self.verified_blocks += self._starts.step
            self.bad_blocks += bad[: _MOST_BAD_BLOCKS - len(self.bad_blocks)]
