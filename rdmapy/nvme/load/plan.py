"""Which blocks a load reads and writes, made many commands ahead."""

from __future__ import annotations

import itertools
import random
import sys
from array import array
from collections.abc import Iterable, Iterator

from rdmapy.nvme.wire.opcodes import IOOpcode

CHUNK = 512
_READ, _WRITE = int(IOOpcode.READ), int(IOOpcode.WRITE)


class Plan:
    """A seed always gives the same sequence, however it is taken.

    Attributes:
        opcode: that of every command, or None for a mix.
    """

    def __init__(
        self, chunks: Iterator[array[int]], write_fraction: float = 0, seed: int = 0
    ) -> None:
        self._chunks = chunks
        self._lbas = array("Q")
        self._opcodes = bytearray()
        self._weights = (write_fraction, 1.0)
        self._random = random.Random(f"opcodes {seed}")
        self.opcode = {0.0: _READ, 1.0: _WRITE}.get(write_fraction)

    def next_lba(self) -> int:
        return self.take_lbas(1)[0]

    def take_lbas(self, count: int) -> array[int]:
        """At most a chunk, as for `take_opcodes`."""
        lbas = self._lbas
        if len(lbas) < count:
            lbas += next(self._chunks)
        taken = lbas[:count]
        del lbas[:count]
        return taken

    def take_opcodes(self, count: int) -> bytearray:
        if self.opcode is not None:
            return bytearray([self.opcode]) * count
        opcodes = self._opcodes
        if len(opcodes) < count:
            kinds = (_WRITE, _READ)
            opcodes.extend(self._random.choices(kinds, cum_weights=self._weights, k=CHUNK))
        taken = opcodes[:count]
        del opcodes[:count]
        return taken


def listed(lbas: Iterable[int]) -> Iterator[array[int]]:
    source = iter(lbas)
    while True:
        yield array("Q", list(itertools.islice(source, CHUNK)))


def in_order(starts: range) -> Iterator[array[int]]:
    return listed(itertools.chain.from_iterable(itertools.repeat(starts)))


def at_random(starts: range, seed: int) -> Iterator[array[int]]:
    """A chunk is worked out as one long integer, which costs a fraction of a loop over it.

    Each LBA has a lane of 128 bits. 64 random bits times the number of places leave an evenly
    chosen place in the lane's upper half.
    """
    generator, places = random.Random(seed), (starts.stop - starts.start) // starts.step
    ones = int.from_bytes((1).to_bytes(16, "little") * CHUNK, "little")
    lower_halves, firsts = ones * ((1 << 64) - 1), ones * starts.start
    while True:
        draws = generator.getrandbits(128 * CHUNK) & lower_halves
        lanes = (draws * places >> 64 & lower_halves) * starts.step + firsts
        chunk = array("Q", lanes.to_bytes(16 * CHUNK, "little"))[::2]
        if sys.byteorder == "big":
            chunk.byteswap()
        yield chunk
