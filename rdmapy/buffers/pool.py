"""Fixed-size registered buffers, for messages too small to be worth registering."""

from __future__ import annotations

import functools
import time

from rdmapy._waiting import Exchange, Signal, deadline_after, run
from rdmapy.errors import PoolExhausted
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.enums import Access
from rdmapy.verbs.handle import Resource


class BufferPool(Resource):
    """`count` slots of `size` bytes, registered once as a single region."""

    def __init__(
        self, pd: ProtectionDomain, *, size: int, count: int, access: Access = Access.NONE
    ) -> None:
        self.size, self.count, self._pd = size, count, pd
        self._memory = pd.allocate(size * count, access)
        self._handle = self._memory._handle
        self._free = list(range(0, size * count, size))[::-1]

    def acquire(self, *, timeout: float | None = 0) -> Buffer:
        """Take a slot, waiting up to `timeout` seconds for one."""
        return run(self._acquire(deadline_after(timeout)))

    def _acquire(self, deadline: float) -> Exchange[Buffer]:
        while True:
            self._handle.check_open()
            if not self._free:
                self._pd._device._trackers.collect()
            try:
                offset = self._free.pop()
            except IndexError:
                if time.monotonic() >= deadline:
                    raise PoolExhausted(f"all {self.count} buffers are in use") from None
                yield Signal(), min(deadline, time.monotonic() + 0.01)
            else:
                give_back = functools.partial(self._free.append, offset)
                return self._memory._lease("pool buffer", offset, self.size, give_back, self)
