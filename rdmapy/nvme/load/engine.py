"""The loop that keeps a queue full.

Bytecode is what limits a load. So when several answers have come, they are taken and replaced
together, in calls that loop in C. Those calls cost too much to set up for one or two, and cannot
explain a failure or verify data; then commands go one at a time.
"""

from __future__ import annotations

import functools
import math
import random
import struct
import sys
import time
from collections.abc import Callable, Sequence
from itertools import groupby, repeat
from operator import itemgetter
from typing import TypeAlias

from rdmapy._base.waiting import Exchange, deadline_after
from rdmapy.errors import ClosedError, QueueFull, RdmaError, TimedOut
from rdmapy.nvme.host.errors import CommandError, VerificationError, queue_name
from rdmapy.nvme.load.plan import Plan
from rdmapy.nvme.load.result import Histogram, LoadResult
from rdmapy.nvme.load.trains import LONGEST_TRAIN, Trains
from rdmapy.nvme.load.verifier import Verifier
from rdmapy.nvme.transport.memory import keyed_sgl
from rdmapy.nvme.transport.queue_core import QueueCore, guards
from rdmapy.nvme.transport.rings import RECEIVE_SIZE
from rdmapy.nvme.wire import nvm
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.completion import Completion
from rdmapy.nvme.wire.opcodes import IOOpcode
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import Access

Progress: TypeAlias = Callable[[LoadResult], object]
# What the commands of one train share: when it left, and its ids, LBAs and opcodes.
_Departure: TypeAlias = tuple[int, Sequence[int], Sequence[int], Sequence[int] | None]

# A slot goes through several ids, so that an answer which comes twice is noticed.
_IDS_FOR_A_SLOT = 8
_FEWEST_TOGETHER = 4
_BREATH_NS, _PROGRESS_NS = 20_000_000, 1_000_000_000
_STATUS_BITS = 0x0FFE
_BIG_ENDIAN = sys.byteorder == "big"
_READ, _WRITE = int(IOOpcode.READ), int(IOOpcode.WRITE)
_put_lba = struct.Struct("<Q").pack_into
_id_and_status = struct.Struct("<12xHH").unpack
_clock = time.monotonic_ns


@functools.lru_cache(maxsize=256)
def _ids_in(count: int) -> Callable[[bytes], tuple[int, ...]]:
    return struct.Struct("<" + f"12xH{RECEIVE_SIZE - 14}x" * count).unpack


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
            guard(core, bytes([self._plan.opcode or _WRITE]) + self._template[1:])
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
        if self._plan.opcode != _READ and self._verifier is None:
            # Zeros would flatter a target that compresses.
            for start in range(0, len(memory), size):
                self._data[start : start + size] = random.Random(start).randbytes(size)
        sgls = [keyed_sgl(memory[at : at + size]) for at in range(0, len(memory), size)]
        capsule = bytearray(self._template)
        capsule[0] = self._plan.opcode or _READ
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
        singly = self._verifier is not None or self._depth < _FEWEST_TOGETHER
        while True:
            while free and self._unsent:
                if singly or len(free) < _FEWEST_TOGETHER or self._unsent < _FEWEST_TOGETHER:
                    length, blocked = 1, self._send_one(free[0])
                else:
                    length = min(LONGEST_TRAIN, self._unsent)
                    blocked = self._send_together(free[:length])
                if blocked is not None:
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
            self._now = now = _clock()
            many = not singly and posted[_FEWEST_TOGETHER - 1].length
            free = (many and self._take_together()) or self._take_singly()
            if now >= stop_at:
                self._unsent = 0
            if core.violation is not None:
                self._stop(core.error())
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

    def _send_one(self, number: int) -> Callable[[], object] | None:
        """If there was no room, returns the post to try again."""
        plan, capsule = self._plan, bytearray(self._capsules[number])
        lba, opcodes = plan.next_lba(), None
        if plan.opcode is None:
            capsule[:1] = opcodes = plan.take_opcodes(1)
            self._writes += opcodes[0] == _WRITE
        if self._verifier is not None:
            lba = self._verifier.before(self._data, number % self._depth, lba, capsule[0])
        _put_lba(capsule, 40, lba)
        self._in_flight[number] = _clock(), (number,), (lba,), opcodes
        self._submitted += 1
        self._unsent -= 1
        try:
            self._core.commands.send(capsule)
        except QueueFull:
            return functools.partial(self._core.commands.send, capsule)
        return None

    def _send_together(self, ids: Sequence[int]) -> Callable[[], object] | None:
        count, plan = len(ids), self._plan
        train = self._trains.idle(count)
        train.capsules[:] = b"".join(itemgetter(*ids)(self._capsules))
        lbas, opcodes = plan.take_lbas(count), None
        if plan.opcode is None:
            train.opcodes[:] = opcodes = plan.take_opcodes(count)
            self._writes += opcodes.count(_WRITE)
        packed = lbas
        if _BIG_ENDIAN:
            (packed := lbas[:]).byteswap()
        train.lbas[:] = packed
        self._in_flight.update(zip(ids, repeat((_clock(), ids, lbas, opcodes))))
        self._submitted += count
        self._unsent -= count
        try:
            train.batch._post_batch()
        except QueueFull:
            return train.batch._post_batch
        return None

    def _send_later(self, post: Callable[[], object]) -> Exchange[None]:
        """The acknowledgements of earlier sends are far behind the answers to them."""
        deadline = time.monotonic() + self._patience
        while self._may_wait(deadline):
            self._core.tracker.collect()
            try:
                post()
            except QueueFull:
                yield self._core.tracker, deadline
            else:
                return

    def _take_together(self) -> Sequence[int]:
        """Returns the ids for the next commands, or none if some answer needs a closer look."""
        ring = self._core.completions
        slots = ring.peek()
        count = len(slots) // RECEIVE_SIZE
        # The status word is bytes 14 and 15. Its lowest bit is the phase, which means nothing.
        failures = slots[14::RECEIVE_SIZE].strip(b"\0\1") or slots[15::RECEIVE_SIZE].strip(b"\0")
        if failures or count < _FEWEST_TOGETHER:
            return ()
        ids = _ids_in(count)(slots)
        ring.skip(count)
        departures = list(map(self._in_flight.pop, ids, repeat(None)))
        for departure, run in groupby(departures):
            if departure is not None:
                together = len(list(run))
                self._answered += together
                self._latencies.add(self._now - departure[0], together)
            elif self._core.violation is None:
                self._core.violated_by_id(ids[departures.index(None)])
        return () if self._core.violation else itemgetter(*ids)(self._next_id)

    def _take_singly(self) -> Sequence[int]:
        core, verifier, free = self._core, self._verifier, []
        ring = core.completions
        while (length := ring.posted[0].length) and core.violation is None:
            if length != Completion.SIZE:
                core.violated_by_length(length)
                break
            answer = ring.take()
            number, status = _id_and_status(answer)
            departure = self._in_flight.pop(number, None)
            if departure is None:
                core.violated_by_id(number)
                break
            self._answered += 1
            self._latencies.add(self._now - departure[0], 1)
            if failed := status & _STATUS_BITS:
                self._fail(number, departure, answer)
            if verifier is not None:
                verifier.after(self._data, number % self._depth, succeeded=not failed)
                if verifier.bad_blocks:
                    self._unsent = 0
            free.append(self._next_id[number])
        return free

    def _fail(self, number: int, departure: _Departure, answer: bytes) -> None:
        self._failed += 1
        if self._error is None:
            _, ids, lbas, opcodes = departure
            capsule, place = bytearray(self._capsules[number]), ids.index(number)
            _put_lba(capsule, 40, lbas[place])
            if opcodes is not None:
                capsule[0] = opcodes[place]
            command, completion = Command.unpack(capsule), Completion.unpack(answer)
            self._stop(CommandError(command, completion, queue_id=self._core.queue_id))

    def _stop(self, error: RdmaError) -> None:
        self._error, self._unsent = self._error or error, 0

    def _result(self, *, lost: int) -> LoadResult:
        verifier, error = self._verifier, self._error
        writes = self._submitted if self._plan.opcode == _WRITE else self._writes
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
