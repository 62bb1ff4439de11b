"""Runs of capsules that are filled a column at a time and posted with one call."""

from __future__ import annotations

from rdmapy.nvme.transport.queue_core import QueueCore
from rdmapy.nvme.transport.rings import capsule_flags
from rdmapy.nvme.wire.command import Command
from rdmapy.verbs.batch import Batch
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.requests import Send

LONGEST_TRAIN = 32
_LBA_WORD = 5


class Train:
    """`capsules` is all of its memory; `lbas` and `opcodes` are those fields of each capsule."""

    __slots__ = ("batch", "capsules", "lbas", "opcodes")

    def __init__(self, capsules: memoryview, batch: Batch) -> None:
        self.capsules, self.batch = capsules, batch
        self.lbas = capsules.cast("Q")[_LBA_WORD :: Command.SIZE // 8]
        self.opcodes = capsules[:: Command.SIZE]


class Trains:
    """Makes a train of each length when it is first needed, and more while those are in flight."""

    def __init__(self, core: QueueCore) -> None:
        self._core = core
        self._memory: list[Buffer] = []
        self._by_length: list[list[Train]] = [[] for _ in range(LONGEST_TRAIN + 1)]

    def idle(self, length: int) -> Train:
        trains = self._by_length[length]
        for train in trains:
            if train.batch.status is not None:
                return train
        trains.append(train := self._make(length))
        return train

    def _make(self, length: int) -> Train:
        session, size = self._core.session, Command.SIZE
        self._memory.append(memory := self._core.lender.scratch(length * size))
        flags = capsule_flags(session)
        batch = session.qp.prepare(
            Send(memory[at : at + size], flags=flags) for at in range(0, length * size, size)
        )
        return Train(memory.view, batch)

    def close(self) -> None:
        self._core.tracker.poll()  # which forgets the batches that have finished
        for memory in self._memory:
            memory.close()
