"""What a check reports."""

from __future__ import annotations

import dataclasses
import enum

from rdmapy._base.host import Diagnosis
from rdmapy.errors import RdmaError, RdmaUnavailable

_LAST_RESORT = "See what `dmesg` says."


class Level(enum.Enum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    FAILED = "failed"


@dataclasses.dataclass(frozen=True)
class Finding:
    """`prevents_rdma` marks a failure that the library would raise as RdmaUnavailable."""

    check: str
    level: Level
    message: str
    fix: str | None = None
    prevents_rdma: bool = False

    @classmethod
    def of(
        cls, check: str, level: Level, problem: Diagnosis | RdmaError, *, advice: str = _LAST_RESORT
    ) -> Finding:
        """The library's own words: the cause, and then the fix, or `advice` if they have none."""
        message, _, fix = str(problem).partition("\n")
        if not fix:
            message, _, fix = message.partition(". ")
        prevents_rdma = level is Level.FAILED and isinstance(problem, RdmaUnavailable)
        return cls(check, level, message.removesuffix("."), fix or advice, prevents_rdma)


def warning_if(others_work: bool) -> Level:
    """A spare port with no cable, or a device that a container was not given, is no failure."""
    return Level.WARNING if others_work else Level.FAILED
