"""Which blocks a load reads and writes, made many commands ahead."""

from __future__ import annotations

import functools
import itertools
import random
from array import array
from collections.abc import Iterable, Iterator

from rdmapy._native.objects import draw_places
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
        self._seed = seed
        self.opcode = {0.0: _READ, 1.0: _WRITE}.get(write_fraction)

    @functools.cached_property
    def _random(self) -> random.Random:
        return random.Random(f"opcodes {self._seed}")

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

    def put_back(self, lbas: array[int], opcodes: bytes) -> None:
        """These are to be taken next."""
        self._lbas[:0] = lbas
        if self.opcode is None:
            self._opcodes[:0] = opcodes


def listed(lbas: Iterable[int]) -> Iterator[array[int]]:
    source = iter(lbas)
    while True:
        yield array("Q", list(itertools.islice(source, CHUNK)))


def in_order(starts: range) -> Iterator[array[int]]:
    return listed(itertools.chain.from_iterable(itertools.repeat(starts)))


def at_random(starts: range, seed: int) -> Iterator[array[int]]:
    """Each takes 128 bits of `random.Random(seed)`. The low 64, as a fraction, choose the place."""
    state = array("I", random.Random(seed).getstate()[1])
    places = (starts.stop - starts.start) // starts.step
    while True:
        yield array("Q", draw_places(state, CHUNK, starts.start, starts.step, places))
