"""A volatile write cache, for a power cut to lose.

Writes go to the storage at once, so reads need not know of it. It keeps what they replaced.
"""

from __future__ import annotations

import collections

from rdmapy.nvme.target.storage import Storage


class WriteCache:
    """Holds the `capacity` blocks written last. Older ones count as being on the medium."""

    def __init__(self, medium: Storage, block_size: int, capacity: int) -> None:
        self._medium, self._block_size, self._capacity = medium, block_size, capacity
        self._replaced: collections.OrderedDict[int, bytes] = collections.OrderedDict()  # by offset
        self.read = medium.read

    def write(self, offset: int, view: memoryview) -> None:
        self._remember(offset, len(view))
        self._medium.write(offset, view)

    def zero(self, offset: int, length: int) -> None:
        self._remember(offset, length)
        self._medium.zero(offset, length)

    def flush(self) -> None:
        self._medium.flush()
        self._replaced.clear()

    def flush_range(self, offset: int, length: int) -> None:
        self._medium.flush()
        self.forget(offset, length)

    def forget(self, offset: int, length: int) -> None:
        """These bytes are on the medium."""
        blocks = range(offset, offset + length, self._block_size)
        for start in blocks if len(blocks) < len(self._replaced) else list(self._replaced):
            if start in blocks:
                self._replaced.pop(start, None)

    def lose(self) -> int:
        """Undo all that was not flushed. Returns the number of blocks."""
        lost = list(self._replaced.items())
        for start, block in lost:
            self._medium.write(start, memoryview(block))
        self._replaced.clear()
        return len(lost)

    def _remember(self, offset: int, length: int) -> None:
        size, replaced = self._block_size, self._replaced
        if (excess := length - self._capacity * size) > 0:
            self.forget(offset, excess)
            offset, length = offset + excess, length - excess
        for start in range(offset, offset + length, size):
            replaced[start] = replaced.pop(start, b"") or bytes(self.read(start, size))
            if len(replaced) > self._capacity:
                replaced.popitem(last=False)
