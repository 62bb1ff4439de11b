"""What a load did, and how long its commands took."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from rdmapy._base import statistics
from rdmapy.errors import RdmaError
from rdmapy.nvme.load.stamp import BadBlock

SIGNIFICANT_BITS = 7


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
        retried: commands that a multipath load sent again. The other figures count each once.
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
    latency: Latency | Any  # not `| None`, which every caller would have to rule out
    verified_blocks: int = 0
    bad_blocks: tuple[BadBlock, ...] = ()
    error: RdmaError | None = None
    retried: int = 0
    # The generation at each LBA whose last write succeeded, if the load stamped its blocks.
    _written: Mapping[int, int] | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def _core(self) -> Mapping[int, int] | None:
        return self._written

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


class Histogram(statistics.Histogram):
    def __init__(self) -> None:
        super().__init__(SIGNIFICANT_BITS)

    def summary(self) -> Latency | None:
        if not self.count:
            return None
        return Latency(
            min=self.smallest / 1e9,
            mean=self.total / self.count / 1e9,
            p50=self.percentile(50) / 1e9,
            p90=self.percentile(90) / 1e9,
            p99=self.percentile(99) / 1e9,
            p99_9=self.percentile(99.9) / 1e9,
            max=self.largest / 1e9,
        )
