"""What a load did, and how long its commands took."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping

from rdmapy.errors import RdmaError
from rdmapy.nvme.wire.stamp import BadBlock

_SIGNIFICANT_BITS = 7


@dataclasses.dataclass(frozen=True, kw_only=True)
class Latency:
    """Seconds from sending a command until its answer was seen. Percentiles are within 1%."""

    min: float
    mean: float
    p50: float
    p90: float
    p99: float
    p99_9: float
    max: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadResult:
    """What `Namespace.run_load` did. In the end, `submitted == completed + failed + lost`.

    Attributes:
        size: the bytes in each command.
        depth: how many commands were kept outstanding.
        seconds: from the first command to the last answer, without any final reading back.
        reads: the reads that were sent.
        writes: the writes that were sent.
        completed: commands that succeeded.
        failed: commands that were answered with another status.
        lost: commands that were never answered. Such a write may or may not have happened.
        latency: of the commands that were answered, or None if there were none.
        verified_blocks: blocks whose stamps were checked.
        bad_blocks: those of them that were wrong.
        error: what stopped the load early, if anything did.
    """

    size: int
    depth: int
    seconds: float
    reads: int
    writes: int
    completed: int
    failed: int
    lost: int
    latency: Latency | None
    verified_blocks: int = 0
    bad_blocks: tuple[BadBlock, ...] = ()
    error: RdmaError | None = None
    # The generation at each LBA whose last write succeeded, if the load stamped its blocks.
    _written: Mapping[int, int] | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def submitted(self) -> int:
        """The commands that were sent."""
        return self.reads + self.writes

    @property
    def iops(self) -> float:
        """Successful commands a second."""
        return self.completed / self.seconds if self.seconds else 0.0

    @property
    def bytes_per_second(self) -> float:
        """The bandwidth of the successful commands."""
        return self.iops * self.size


class Histogram:
    """Of nanoseconds, in buckets that grow with the value, so its size is bounded.

    Attributes:
        samples: new values, for the next `fold`.
    """

    def __init__(self) -> None:
        self.samples: list[int] = []
        self._buckets: collections.Counter[int] = collections.Counter()
        self._total = self._largest = 0
        self._smallest = math.inf

    def fold(self) -> None:
        buckets = self._buckets
        # Commands that went out and came back together have one value.
        tally = collections.Counter(self.samples)
        self.samples.clear()
        for value, count in tally.items():
            shift = max(value.bit_length() - _SIGNIFICANT_BITS, 0)
            buckets[(value >> shift << shift) + (1 << shift >> 1)] += count
            self._total += value * count
        if tally:
            self._smallest = min(self._smallest, min(tally))
            self._largest = max(self._largest, max(tally))

    def summary(self) -> Latency | None:
        self.fold()
        count = self._buckets.total()
        if not count:
            return None
        ordered = sorted(self._buckets.items())

        def percentile(per_mille: int) -> float:
            above = count - -(-count * per_mille // 1000)
            for value, within in reversed(ordered):
                if (above := above - within) < 0:
                    return min(max(value, self._smallest), self._largest) / 1e9
            raise AssertionError("the buckets hold every sample")

        return Latency(
            min=self._smallest / 1e9,
            mean=self._total / count / 1e9,
            p50=percentile(500),
            p90=percentile(900),
            p99=percentile(990),
            p99_9=percentile(999),
            max=self._largest / 1e9,
        )
