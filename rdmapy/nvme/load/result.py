"""What a load did, and how long its commands took."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping

from rdmapy.errors import RdmaError
from rdmapy.nvme.load.stamp import BadBlock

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
    """Of nanoseconds, in buckets that grow with the value, so its size is bounded."""

    def __init__(self) -> None:
        self._buckets: collections.defaultdict[int, int] = collections.defaultdict(int)
        self._total = self._largest = 0
        self._smallest = math.inf

    def add(self, value: int, count: int) -> None:
        shift = (value >> _SIGNIFICANT_BITS).bit_length()
        self._buckets[value >> shift << shift] += count
        self._total += value * count
        if value < self._smallest:
            self._smallest = value
        if value > self._largest:
            self._largest = value

    def summary(self) -> Latency | None:
        count = sum(self._buckets.values())
        if not count:
            return None
        ordered = sorted(self._buckets.items())

        def percentile(per_mille: int) -> float:
            above = count - -(-count * per_mille // 1000)
            for value, within in reversed(ordered):
                if (above := above - within) < 0:
                    middle = value + (1 << (value >> _SIGNIFICANT_BITS).bit_length() >> 1)
                    return min(max(middle, self._smallest), self._largest) / 1e9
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
