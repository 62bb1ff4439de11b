"""The loop that keeps a queue full. Python plans and judges, and loads.c takes each command."""

from __future__ import annotations

import copy
import math
import random
import sys
import time
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from rdmapy._base.waiting import Exchange, deadline_after
from rdmapy.errors import ClosedError, RdmaError, TimedOut
from rdmapy.nvme.host.errors import VerificationError
from rdmapy.nvme.host.queue_core import QueueCore, Sent
from rdmapy.nvme.load.plan import CHUNK, Plan
from rdmapy.nvme.load.protected import ProtectedSlots
from rdmapy.nvme.load.result import SIGNIFICANT_BITS, Histogram, LoadResult
from rdmapy.nvme.load.verifier import Verifier
from rdmapy.nvme.transport import Buffer, insist
from rdmapy.nvme.transport.command_queue import Load
from rdmapy.nvme.wire import nvm
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.opcodes import IOOpcode
from rdmapy.nvme.wire.protection import with_guard_checked

if TYPE_CHECKING:
    from rdmapy.nvme.host.namespace_core import NamespaceCore

Progress: TypeAlias = Callable[[LoadResult], object]

_PROGRESS_SECONDS = 1


class Engine:
    """Runs `plan`, with `depth` commands of `blocks` blocks outstanding, for `count` or `duration`.

    If something stops it, `run` on another controller goes on from there.

    Attributes:
        timeout: the longest that the target may stay silent.
        stretches: how many runs have come as far as sending.
    """

    def __init__(
        self,
        namespace: NamespaceCore,
        plan: Plan,
        verifier: Verifier | None,
        *,
        queue_id: int,
        blocks: int,
        depth: int,
        count: int,
        duration: float | None = None,
        timeout: float | None,
        progress: Progress | None = None,
    ) -> None:
        self._plan, self._verifier, self._progress = plan, verifier, progress
        write = nvm.write(namespace.nsid, 0, blocks)
        self._protected = None
        if (protection := namespace.protection) is not None:
            self._protected = ProtectedSlots(protection, namespace.nsid, blocks, verifier)
            write = with_guard_checked(write)  # C fills in the LBA, but no reference tag
        self._read, self._write = nvm.read(namespace.nsid, 0, blocks).pack(), write.pack()
        self._size, self._depth, self._queue_id = blocks * namespace.block_size, depth, queue_id
        self.timeout, self.writes, self.stretches = timeout, plan.opcode != IOOpcode.READ, 0
        self._unplanned, self._duration = count, _as_float(duration)
        self._chunk = array("Q"), b""
        self._earlier = _Tally()
        self._cancelled = False
        self._error: RdmaError | None = None

    def run(self, namespace: NamespaceCore) -> Exchange[None]:
        core = namespace.queue(self._queue_id)
        core.check_guards(self._write if self.writes else self._read)
        try:
            yield from core.reserve(self, deadline_after(self.timeout))
            yield from self._run_alone(core)
        finally:
            insist(core.release, self)

    def drain(self) -> None:
        """During `run`: have it end once the commands that are out have been answered."""
        if self.stretches:
            self._load.stopped = True

    @property
    def has_more(self) -> bool:
        """Whether another `run` has anything to send."""
        if self._cancelled or self._verdict() is not None:
            return False
        in_time = time.monotonic() < self._started + self._duration
        return bool(self._unfinished() or (in_time and (self._unplanned or self._load.planned)))

    def _unfinished(self) -> list[Sent]:
        return [sent for sent in self._load.slots if sent.done and not sent.succeeded]

    def _carry_over(self) -> None:
        """What failed or was lost comes first, and then what was planned but never sent."""
        load, again = self._load, [sent.command for sent in self._unfinished()]
        lbas = array("Q", (nvm.BlockFields.unpack(command).lba for command in again))
        opcodes = bytes(Command.unpack(command).opcode for command in again)
        self._earlier.add(load)
        self._earlier.take_back(opcodes)
        if time.monotonic() >= self._started + self._duration:
            self._unplanned = 0
        elif load.planned:
            lbas += self._chunk[0][-load.planned :]
            opcodes += self._chunk[1][-load.planned :]
        self._plan.put_back(lbas, opcodes)
        self._unplanned += len(lbas)

    def _run_alone(self, core: QueueCore) -> Exchange[None]:
        self._depth = min(self._depth, core.depth)
        with core.allocate(self._depth * self._size) as memory:
            load = self._prepare(core, memory)
            if self.stretches:
                self._carry_over()
            else:
                self._started = time.monotonic()
            self._core, self._load, self._error = core, load, None
            self.stretches += 1
            try:
                yield from self._loop()
            except BaseException as error:
                insist(self._abandon, "a load was interrupted")
                if not isinstance(error, ClosedError) or not core.session.handle.closed:
                    raise
                self._error = core.error()

    def _prepare(self, core: QueueCore, memory: Buffer) -> Load:
        size, verifier = self._size, self._protected or self._verifier
        if verifier is not None:
            verifier.use(memory.view)
        if self._verifier is None and self.writes:
            # Zeros would flatter a target that compresses.
            for start in range(0, len(memory), size):
                memory.view[start : start + size] = random.Random(start).randbytes(size)
        return Load(
            core, memory, self._depth, self._read, self._write, IOOpcode.WRITE,
            SIGNIFICANT_BITS, verifier.before if verifier else None,
            verifier.after if verifier else None,
        )  # fmt: skip

    def _loop(self) -> Exchange[None]:
        core, load, plan, progress = self._core, self._load, self._plan, self._progress
        tracker, session, patience = core.tracker, core.session, _as_float(self.timeout)
        heard, stop_at = time.monotonic(), self._started + self._duration
        if self.stretches > 1 and heard >= stop_at:  # only what is owed is left
            stop_at = math.inf
        report_at = math.inf if progress is None else heard + _PROGRESS_SECONDS
        due = min(stop_at, report_at, heard + patience)
        while True:
            load.advance()
            if plans := not load.planned and self._unplanned and not load.stopped:
                count = min(self._unplanned, CHUNK)
                lbas, opcodes = self._chunk = plan.take_lbas(count), bytes(plan.take_opcodes(count))
                load.plan(lbas.tobytes(), opcodes)
                self._unplanned -= count
            if not load.in_flight and (load.stopped or not load.planned):
                return
            if session.ended is not None or session.handle.inherited:
                self._lose(None)
                return
            if time.monotonic() >= due:
                now, heard = time.monotonic(), max(heard, load.last_answer / 1e9)
                if now >= heard + patience:
                    self._lose(f"{load.in_flight} commands of a load got no answer in time")
                    return
                if now >= stop_at:
                    load.stopped, stop_at = True, math.inf
                if progress is not None and now >= report_at:
                    if progress(self.result()) is False:
                        load.stopped = self._cancelled = True
                    report_at, heard = now + _PROGRESS_SECONDS, heard + time.monotonic() - now
                due = min(stop_at, report_at, heard + patience)
                yield tracker, 0  # `progress` may have collected answers
            else:
                yield tracker, 0 if plans else due

    def _lose(self, silence: str | None) -> None:
        core, load = self._core, self._load
        self._abandon(silence or "a load was interrupted")
        load.advance()
        if silence is not None:
            self._error = TimedOut(f"{silence} on {core.name} of {core.session.name}")
        else:
            self._error = core.error(f"a load's last {load.lost} commands" if load.lost else "")

    def _abandon(self, reason: str) -> None:
        """The target must not be left with commands whose memory is about to go."""
        self._load.stopped = True
        if self._load.in_flight and not self._core.session.handle.inherited:
            self._core.end(reason)
            self._core.abandon_all()

    def refusals(self) -> list[RdmaError]:
        """The commands that failed in the latest run."""
        return [self._core.command_error(sent) for sent in self._unfinished() if sent.answer]

    def loss(self) -> RdmaError | None:
        """Why the queue of the latest run has ended, if it has."""
        core, lost = self._core, self._load.lost
        if self._error is None and (lost or core.violation is not None):
            return core.error(f"a load's last {lost} commands" if lost else "")
        return self._error

    def _verdict(self) -> RdmaError | None:
        if self._verifier is not None and self._verifier.bad_blocks:
            return VerificationError(self._verifier.bad_blocks)
        return None if self._protected is None else self._protected.error

    def result(self) -> LoadResult:
        load, verifier, tally = self._load, self._verifier, self._earlier.copy()
        tally.add(load)
        refusal = None if load.failure is None else self._core.command_error(load.failure)
        return LoadResult(
            size=self._size,
            depth=self._depth,
            seconds=max(tally.last_answer / 1e9 - self._started, 0),
            reads=tally.reads,
            writes=tally.writes,
            completed=tally.completed,
            failed=load.failed,
            lost=load.lost,
            retried=tally.retried,
            latency=tally.latencies.summary(),
            verified_blocks=verifier.verified_blocks if verifier else 0,
            bad_blocks=tuple(verifier.bad_blocks) if verifier else (),
            error=self._verdict() or refusal or self.loss(),
            _written=verifier.written if verifier else None,
        )


class _Tally:
    def __init__(self) -> None:
        self.reads = self.writes = self.completed = self.retried = self.last_answer = 0
        self.latencies = Histogram()

    def copy(self) -> _Tally:
        return copy.deepcopy(self) if self.reads or self.writes or self.retried else _Tally()

    def add(self, load: Load) -> None:
        self.reads += load.reads
        self.writes += load.writes
        self.completed += load.completed
        self.last_answer = max(self.last_answer, load.last_answer)
        self.latencies.merge(
            load.latencies,
            total=load.total_latency,
            smallest=load.least_latency,
            largest=load.most_latency,
        )

    def take_back(self, opcodes: bytes) -> None:
        """These commands will be counted when they are sent again."""
        self.reads -= opcodes.count(IOOpcode.READ)
        self.writes -= opcodes.count(IOOpcode.WRITE)
        self.retried += len(opcodes)


def _as_float(seconds: float | None) -> float:
    return math.inf if seconds is None or seconds > sys.float_info.max else seconds
