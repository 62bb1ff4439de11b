"""The loop that keeps a queue full. Python plans and judges, and loads.c takes each command."""

from __future__ import annotations

import math
import random
import sys
import time
from collections.abc import Callable
from typing import TypeAlias

from rdmapy._base.waiting import Exchange, deadline_after
from rdmapy.errors import ClosedError, RdmaError, TimedOut
from rdmapy.nvme.host.errors import VerificationError
from rdmapy.nvme.host.queue_core import QueueCore
from rdmapy.nvme.load.plan import CHUNK, Plan
from rdmapy.nvme.load.protected import ProtectedSlots
from rdmapy.nvme.load.result import SIGNIFICANT_BITS, Histogram, LoadResult
from rdmapy.nvme.load.verifier import Verifier
from rdmapy.nvme.transport import Buffer, insist
from rdmapy.nvme.transport.command_queue import Load
from rdmapy.nvme.wire import nvm
from rdmapy.nvme.wire.opcodes import IOOpcode
from rdmapy.nvme.wire.protection import Protection, with_guard_checked

Progress: TypeAlias = Callable[[LoadResult], object]

_PROGRESS_SECONDS = 1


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
        protection: Protection | None = None,
    ) -> None:
        self._core, self._plan, self._verifier = core, plan, verifier
        write = nvm.write(nsid, 0, blocks)
        self._protected = None
        if protection is not None:
            self._protected = ProtectedSlots(protection, nsid, blocks, verifier)
            write = with_guard_checked(write)  # C fills in the LBA, but no reference tag
        self._read, self._write = nvm.read(nsid, 0, blocks).pack(), write.pack()
        self._size, self._depth = blocks * block_size, depth
        self._error: RdmaError | None = None

    def run(
        self, count: int, duration: float, timeout: float | None, progress: Progress | None
    ) -> Exchange[LoadResult]:
        """`timeout` is the longest that the target may stay silent."""
        core = self._core
        core.check_guards(self._read if self._plan.opcode == IOOpcode.READ else self._write)
        try:
            yield from core.reserve(self, deadline_after(timeout))
            yield from self._run_alone(count, duration, timeout, progress)
        finally:
            insist(core.release, self)
        return self._result()

    def _run_alone(
        self, count: int, duration: float, timeout: float | None, progress: Progress | None
    ) -> Exchange[None]:
        core = self._core
        with core.allocate(self._depth * self._size) as memory:
            self._load = self._prepare(memory)
            self._started = time.monotonic()
            try:
                yield from self._loop(count, _as_float(duration), _as_float(timeout), progress)
            except BaseException as error:
                insist(self._abandon, "a load was interrupted")
                if not isinstance(error, ClosedError) or not core.session.handle.closed:
                    raise
                self._error = core.error()

    def _prepare(self, memory: Buffer) -> Load:
        size, verifier = self._size, self._protected or self._verifier
        if verifier is not None:
            verifier.use(memory.view)
        if self._verifier is None and self._plan.opcode != IOOpcode.READ:
            # Zeros would flatter a target that compresses.
            for start in range(0, len(memory), size):
                memory.view[start : start + size] = random.Random(start).randbytes(size)
        return Load(
            self._core, memory, self._depth, self._read, self._write, IOOpcode.WRITE,
            SIGNIFICANT_BITS, verifier.before if verifier else None,
            verifier.after if verifier else None,
        )  # fmt: skip

    def _loop(
        self, unplanned: int, duration: float, patience: float, progress: Progress | None
    ) -> Exchange[None]:
        core, load, plan, started = self._core, self._load, self._plan, self._started
        tracker, session = core.tracker, core.session
        stop_at = started + duration
        report_at = math.inf if progress is None else started + _PROGRESS_SECONDS
        due = min(stop_at, report_at, started + patience)
        heard = started
        while True:
            load.advance()
            if plans := unplanned and not load.planned and not load.stopped:
                count = min(unplanned, CHUNK)
                load.plan(plan.take_lbas(count).tobytes(), bytes(plan.take_opcodes(count)))
                unplanned -= count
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
                    load.stopped |= progress(self._result()) is False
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

    def _result(self) -> LoadResult:
        core, load, verifier, error = self._core, self._load, self._verifier, self._error
        if load.failure is not None:
            error = core.command_error(load.failure)
        elif error is None and (load.lost or core.violation is not None):
            error = core.error(f"a load's last {load.lost} commands" if load.lost else "")
        if verifier is not None and verifier.bad_blocks:
            error = VerificationError(verifier.bad_blocks)
        elif self._protected is not None:
            error = self._protected.error or error
        latencies = Histogram()
        latencies.merge(
            load.latencies,
            total=load.total_latency,
            smallest=load.least_latency,
            largest=load.most_latency,
        )
        return LoadResult(
            size=self._size,
            depth=self._depth,
            seconds=max(load.last_answer / 1e9 - self._started, 0),
            reads=load.reads,
            writes=load.writes,
            completed=load.completed,
            failed=load.failed,
            lost=load.lost,
            latency=latencies.summary(),
            verified_blocks=verifier.verified_blocks if verifier else 0,
            bad_blocks=tuple(verifier.bad_blocks) if verifier else (),
            error=error,
            _written=verifier.written if verifier else None,
        )


def _as_float(seconds: float | None) -> float:
    return math.inf if seconds is None or seconds > sys.float_info.max else seconds
