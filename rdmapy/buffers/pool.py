"""Fixed-size registered buffers, for messages too small to be worth registering."""

from __future__ import annotations

import dataclasses
import time

from rdmapy._base.checks import integer
from rdmapy._base.core import core_of
from rdmapy._base.waiting import Exchange, deadline_after, run
from rdmapy.buffers.lender import Lender
from rdmapy.errors import PoolExhausted
from rdmapy.verbs.buffer import Buffer, Region
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.enums import Access
from rdmapy.verbs.registration import LARGEST, allocate_region, check_access

_ALIGNMENT = 8  # of an atomic's target
_NO_WAIT = 0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolStats:
    """The counters of a `BufferPool`, at one moment.

    Attributes:
        hits: acquires that got a slot.
        misses: acquires that raised `PoolExhausted`.
        free: slots that can be acquired now.
        in_use: slots that are acquired, or released with work still in flight.
    """

    hits: int
    misses: int
    free: int
    in_use: int


class BufferPool(Lender):
    """`count` slots of `size` bytes, registered once as a single region.

    With remote `access`, the key of one slot opens them all.

    Raises:
        RegistrationError: most often, the locked-memory limit is too low.
    """

    def __init__(
        self, pd: ProtectionDomain, *, size: int, count: int, access: Access = Access.NONE
    ) -> None:
        self._size = size = integer("size", size, 1, LARGEST)
        self._count = count = integer("count", count, 1, LARGEST)
        self._misses = 0
        flags, stride = check_access(access), size + -size % _ALIGNMENT
        super().__init__(pd, "buffer pool")
        try:
            self._region = region = Region(self._handle)
            allocate_region(region, core_of(pd), stride * count, flags)
            for slot in reversed(range(count)):
                address = region.address + slot * stride
                self._shelf.add(Buffer(region, region.handle, address, size, None, True), 0, None)
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> int:
        """The length of each buffer."""
        return self._size

    @property
    def count(self) -> int:
        """How many buffers there are."""
        return self._count

    @property
    def stats(self) -> PoolStats:
        """The counters, as they are now."""
        shelf = self._shelf
        return PoolStats(hits=shelf.hits, misses=self._misses, free=shelf.idle, in_use=shelf.busy)

    def acquire(self, *, timeout: float | None = _NO_WAIT) -> Buffer:
        """Take the slot that was freed last, waiting up to `timeout` seconds for one.

        It still holds what its last user left in it.

        Raises:
            PoolExhausted: every slot is still in use.
        """
        if timeout is not _NO_WAIT:
            deadline_after(timeout)  # a bad timeout is an error even when there is a slot
        buffer = self._shelf.take(self._size, self)
        if buffer is None:
            return run(self._acquire(deadline_after(timeout)))
        return buffer

    def _acquire(self, deadline: float) -> Exchange[Buffer]:
        """`acquire` as an exchange."""
        shelf, pause = self._shelf, _FIRST_PAUSE
        while True:
            self._handle.check_open()
            if not shelf.idle:
                self._collect()
            if (buffer := shelf.take(self._size, self)) is not None:
                return buffer
            now = time.monotonic()
            draining = sum(lease.closed for lease in self._region.handle.children.copy())
            if now >= deadline:
                self._misses += 1
                raise PoolExhausted(self._explain(draining))
            if draining:  # their work may be on any completion queue, with nobody waiting there
                pause = min(pause * 1.5, _LONGEST_PAUSE)
                yield shelf, min(deadline, now + pause)
            else:
                yield shelf, deadline

    def _explain(self, draining: int) -> str:
        in_flight = f", {draining} of them released but with work in flight" if draining else ""
        return (
            f"all {self._count} buffers of {self._size} bytes are in use{in_flight}. "
            "Release one, wait for one with `timeout`, or make the pool with a larger `count`."
        )
