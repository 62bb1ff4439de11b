"""The loop that keeps a queue full.

Bytecode is what limits a load, so none runs for a single command: each turn takes all the answers
that have come and replaces them together, in calls that loop in C.
"""

from __future__ import annotations

import functools
import math
import operator
import random
import struct
import sys
import time
from array import array
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import TypeAlias

from rdmapy._waiting import Exchange, deadline_after
from rdmapy.errors import ClosedError, QueueFull, RdmaError, TimedOut
from rdmapy.nvme.host.errors import CommandError, VerificationError, queue_name
from rdmapy.nvme.host.load.plan import Plan
from rdmapy.nvme.host.load.result import Histogram, LoadResult
from rdmapy.nvme.host.load.trains import LONGEST_TRAIN, Train, Trains
from rdmapy.nvme.host.load.verifier import Verifier
from rdmapy.nvme.host.memory import keyed_sgl
from rdmapy.nvme.host.queue_core import QueueCore, guards
from rdmapy.nvme.host.rings import RECEIVE_SIZE
from rdmapy.nvme.wire import nvm
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.completion import Completion
from rdmapy.nvme.wire.opcodes import IOOpcode
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import Access

Progress: TypeAlias = Callable[[LoadResult], object]
# What the commands of one train share: when it left, and its ids, LBAs and opcodes.
_Departure: TypeAlias = "tuple[int, Sequence[int], array[int], bytearray | None]"

# A slot goes through several ids, so that an answer which comes twice is noticed.
_IDS_FOR_A_SLOT = 8
_SAMPLES_TO_FOLD = 1024
_BREATH_NS, _PROGRESS_NS = 20_000_000, 1_000_000_000
_STATUS_BITS = 0x0FFE
_BIG_ENDIAN = sys.byteorder == "big"
_departure_time = operator.itemgetter(0)
_clock = time.monotonic_ns


@functools.lru_cache(maxsize=256)
def _ids_and_statuses(count: int) -> Callable[[bytes], tuple[int, ...]]:
    return struct.Struct("<" + f"12xHH{RECEIVE_SIZE - Completion.SIZE}x" * count).unpack


class Engine:
    """Runs `plan` once, with `depth` commands of `blocks` blocks outstanding."""

    def __init__(
        self,
        core: QueueCore,
        plan: Plan,
        verifier: Verifier | None,
        *,
        nsid: int,
        block_size: int,
        blocks: int,
        depth: int,
    ) -> None:
        self._core, self._plan, self._verifier = core, plan, verifier
        self._template = nvm.read(nsid, 0, blocks).pack()
        self._size, self._depth = blocks * block_size, depth
        ids = _IDS_FOR_A_SLOT * depth
        self._next_id = [(number + depth) % ids for number in range(ids)]
        self._in_flight: dict[int, _Departure] = {}
        self._latencies = Histogram()
        self._submitted = self._writes = self._answered = self._failed = 0
        self._started = self._now = _clock()
        self._unsent = 0
        self._error: RdmaError | None = None

    def run(
        self, count: int, duration: float, timeout: float | None, progress: Progress | None
    ) -> Exchange[LoadResult]:
        """`timeout` is the longest that the target may stay silent."""
        core = self._core
        for guard in guards:
            guard(core, self._plan.opcode or IOOpcode.WRITE)
        self._unsent = count
        self._patience = math.inf if timeout is None else timeout
        yield from core.borrow(deadline_after(timeout))
        try:
            access = Access.REMOTE_READ | Access.REMOTE_WRITE
            with core.session.pd.allocate(self._depth * self._size, access) as memory:
                self._prepare(memory)
                try:
                    yield from self._loop(duration, progress)
                except BaseException as error:
                    # Commands may be out that nobody would know the answers of.
                    core.end("a load was interrupted")
                    if not isinstance(error, ClosedError) or not core.session.handle.closed:
                        raise
                    self._stop(core.error())
                finally:
                    self._trains.close()
        finally:
            core.borrowed = False
            core.tracker.notify()
        return self._result(lost=len(self._in_flight))

    def _prepare(self, memory: Buffer) -> None:
        size, self._data = self._size, memory.view
        self._trains = Trains(self._core)
        if self._plan.opcode != IOOpcode.READ and self._verifier is None:
            # Zeros would flatter a target that compresses.
            for start in range(0, len(memory), size):
                self._data[start : start + size] = random.Random(start).randbytes(size)
        sgls = [keyed_sgl(memory[at : at + size]) for at in range(0, len(memory), size)]
        capsule = bytearray(self._template)
        capsule[0] = self._plan.opcode or IOOpcode.READ
        self._capsules = []
        for number in range(len(self._next_id)):
            capsule[2:4] = number.to_bytes(2, "little")
            capsule[24:40] = sgls[number % self._depth]
            self._capsules.append(bytes(capsule))

    def _loop(self, duration: float, progress: Progress | None) -> Exchange[None]:
        core, in_flight = self._core, self._in_flight
        tracker, session, posted = core.tracker, core.session, core.completions.posted
        self._started = self._now = now = _clock()
        stop_at = now + duration * 1e9
        breathe_at, report_at = now + _BREATH_NS, now + _PROGRESS_NS
        free: Sequence[int] = range(self._depth)
        while True:
            while free and self._unsent:
                length = min(LONGEST_TRAIN, self._unsent)
                if (blocked := self._send(free[:length])) is not None:
                    yield from self._send_later(blocked)
                free = free[length:]
            if not in_flight:
                return
            if now >= breathe_at:  # other tasks get their turn even if answers never run out
                yield tracker, 0
                breathe_at = now + _BREATH_NS
                if progress is not None and now >= report_at:
                    report_at = now + _PROGRESS_NS
                    if progress(self._result(lost=0)) is False:
                        self._unsent = 0
            deadline = 0.0
            while True:
                ended = session.ended  # read first: whatever came before the end is collected next
                tracker.collect()
                if posted[0].length:
                    break
                deadline = deadline or time.monotonic() + self._patience
                if ended is not None:
                    self._stop(core.error(f"a load's last {len(in_flight)} commands"))
                    return
                if self._may_wait(deadline):
                    yield tracker, deadline
            free = self._take_answers()
            now = self._now
            if now >= stop_at:
                self._unsent = 0
            if core.violation is not None:
                return

    def _may_wait(self, deadline: float) -> bool:
        core = self._core
        if core.completions.posted[0].status is not None:
            core.check_next_receive()
        if core.session.handle.closed:
            raise core.session.handle.closed_error()
        if time.monotonic() >= deadline:
            silence = f"{len(self._in_flight)} commands of a load got no answer in time"
            self._stop(TimedOut(f"{silence} on {queue_name(core.queue_id)} of {core.session.name}"))
            core.end(silence)
        return core.session.ended is None

    def _send(self, ids: Sequence[int]) -> Train | None:
        """Returns the train if there was no room for it."""
        count, plan = len(ids), self._plan
        train = self._trains.idle(count)
        train.capsules[:] = b"".join(map(self._capsules.__getitem__, ids))
        lbas, opcodes = plan.take_lbas(count), None
        if plan.opcode is None:
            train.opcodes[:] = opcodes = plan.take_opcodes(count)
            self._writes += opcodes.count(IOOpcode.WRITE)
        if self._verifier is not None:
            slots = [number % self._depth for number in ids]
            self._verifier.before(self._data, slots, lbas, opcodes or repeat(plan.opcode or 0))
        if _BIG_ENDIAN:
            lbas.byteswap()
        train.lbas[:] = lbas
        self._in_flight.update(zip(ids, repeat((_clock(), ids, lbas, opcodes))))
        self._submitted += count
        self._unsent -= count
        try:
            train.post()
        except QueueFull:
            return train
        return None

    def _send_later(self, train: Train) -> Exchange[None]:
        """The acknowledgements of earlier sends are far behind the answers to them."""
        deadline = time.monotonic() + self._patience
        while self._may_wait(deadline):
            self._core.tracker.collect()
            try:
                train.post()
            except QueueFull:
                yield self._core.tracker, deadline
            else:
                return

    def _take_answers(self) -> Sequence[int]:
        """Returns the ids for the next commands."""
        lengths, _, slots = self._core.completions.take()
        self._now = now = _clock()
        count = len(lengths)
        fields = _ids_and_statuses(count)(slots)
        ids = fields[::2]
        if lengths.count(Completion.SIZE) != count or self._verifier or max(fields[1::2]) > 1:
            return self._take_one_by_one(lengths, slots, fields)
        departures = list(map(self._in_flight.pop, ids, repeat(None)))
        if not all(departures):
            self._core.violated_by_id(ids[departures.index(None)])
            self._stop(self._core.error())
            departures = list(filter(None, departures))
        self._answered += len(departures)
        samples = self._latencies.samples
        samples += map(operator.sub, repeat(now), map(_departure_time, departures))  # type: ignore[arg-type]
        if len(samples) >= _SAMPLES_TO_FOLD:
            self._latencies.fold()
        return list(map(self._next_id.__getitem__, ids))

    def _take_one_by_one(
        self, lengths: list[int], slots: bytes, fields: tuple[int, ...]
    ) -> Sequence[int]:
        core, verifier, free = self._core, self._verifier, []
        for index, length in enumerate(lengths):
            number, failed = fields[2 * index], fields[2 * index + 1] & _STATUS_BITS
            if length != Completion.SIZE:
                core.violated_by_length(length)
            elif number not in self._in_flight:
                core.violated_by_id(number)
            if core.violation is not None:
                self._stop(core.error())
                break
            departure = self._in_flight.pop(number)
            self._answered += 1
            self._latencies.samples.append(self._now - departure[0])
            if failed:
                self._fail(number, departure, slots[index * RECEIVE_SIZE :])
            if verifier is not None:
                verifier.after(self._data, number % self._depth, succeeded=not failed)
                if verifier.bad_blocks:
                    self._unsent = 0
            free.append(self._next_id[number])
        if len(self._latencies.samples) >= _SAMPLES_TO_FOLD:
            self._latencies.fold()
        return free

    def _fail(self, number: int, departure: _Departure, answer: bytes) -> None:
        self._failed += 1
        if self._error is None:
            _, ids, lbas, opcodes = departure
            capsule, place = bytearray(self._capsules[number]), ids.index(number)
            capsule[40:48] = lbas[place : place + 1].tobytes()
            if opcodes is not None:
                capsule[0] = opcodes[place]
            command, completion = Command.unpack(capsule), Completion.unpack(answer)
            self._stop(CommandError(command, completion, queue_id=self._core.queue_id))

    def _stop(self, error: RdmaError) -> None:
        self._error, self._unsent = self._error or error, 0

    def _result(self, *, lost: int) -> LoadResult:
        verifier, error = self._verifier, self._error
        writes = self._submitted if self._plan.opcode == IOOpcode.WRITE else self._writes
        if verifier is not None and verifier.bad_blocks:
            error = VerificationError(verifier.bad_blocks)
        return LoadResult(
            size=self._size,
            depth=self._depth,
            seconds=(self._now - self._started) / 1e9,
            reads=self._submitted - writes,
            writes=writes,
            completed=self._answered - self._failed,
            failed=self._failed,
            lost=lost,
            latency=self._latencies.summary(),
            verified_blocks=verifier.verified_blocks if verifier else 0,
            bad_blocks=tuple(verifier.bad_blocks) if verifier else (),
            error=error,
            _written=verifier.written if verifier else None,
        )
