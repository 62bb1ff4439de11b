"""Which blocks a load reads and writes, made many commands ahead."""

from __future__ import annotations

import itertools
import operator
import random
import struct
from array import array
from collections.abc import Iterator

from rdmapy.nvme.wire.opcodes import IOOpcode

_CHUNK = 512
_unpack_draws = struct.Struct(f"<{_CHUNK}Q").unpack


class Plan:
    """A seed always gives the same sequence, however it is taken.

    Attributes:
        opcode: that of every command, or None for a mix.
    """

    def __init__(self, lbas: Iterator[int], write_fraction: float = 0, seed: int = 0) -> None:
        self._source = lbas
        self._lbas = array("Q")
        self._opcodes = bytearray()
        self._weights = (write_fraction, 1.0)
        self._random = random.Random(f"opcodes {seed}")
        self.opcode = {0.0: IOOpcode.READ, 1.0: IOOpcode.WRITE}.get(write_fraction)

    def take_lbas(self, count: int) -> array[int]:
        lbas = self._lbas
        if len(lbas) < count:
            lbas.fromlist(list(itertools.islice(self._source, _CHUNK)))
        taken = lbas[:count]
        del lbas[:count]
        return taken

    def take_opcodes(self, count: int) -> bytearray:
        opcodes = self._opcodes
        if len(opcodes) < count:
            kinds = (int(IOOpcode.WRITE), int(IOOpcode.READ))
            opcodes.extend(self._random.choices(kinds, cum_weights=self._weights, k=_CHUNK))
        taken = opcodes[:count]
        del opcodes[:count]
        return taken


def in_order(starts: range) -> Iterator[int]:
    return itertools.chain.from_iterable(itertools.repeat(starts))


def at_random(starts: range, seed: int) -> Iterator[int]:
    # 64 random bits for each, so that the remainder favours no place to speak of.
    generator, repeat = random.Random(seed), itertools.repeat
    chunks = map(_unpack_draws, map(generator.randbytes, repeat(8 * _CHUNK)))
    count = (starts.stop - starts.start) // starts.step
    lbas = map(operator.mod, itertools.chain.from_iterable(chunks), repeat(count))
    if starts.step > 1:
        lbas = map(operator.mul, lbas, repeat(starts.step))
    return map(operator.add, lbas, repeat(starts.start)) if starts.start else lbas
