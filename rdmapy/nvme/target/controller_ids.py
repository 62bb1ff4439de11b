"""Controller ids. A host takes all targets with one NQN for one subsystem, so they share theirs."""

from __future__ import annotations

import threading
import weakref

from rdmapy.nvme.transport.link import Link
from rdmapy.nvme.wire.connect import MAX_CONTROLLER_ID

_lock = threading.RLock()
_by_nqn: weakref.WeakValueDictionary[str, ControllerIds] = weakref.WeakValueDictionary()


class ControllerIds:
    def __init__(self) -> None:
        self._last: dict[int, int] = {}  # by the first id of the targets that count together
        self._holders: weakref.WeakValueDictionary[int, Link] = weakref.WeakValueDictionary()

    def claim(self, first: int, link: Link) -> int | None:
        """The next free id, which is taken until `link` ends."""
        with _lock:
            number = self._last.get(first, first - 1)
            # Ids go round, so that an I/O queue that comes late does not find a successor.
            for _ in range(MAX_CONTROLLER_ID):
                number = number % MAX_CONTROLLER_ID + 1
                holder = self._holders.get(number)
                if holder is None or holder.ended is not None:
                    self._last[first], self._holders[number] = number, link
                    return number
        return None


def shared_ids(nqn: str) -> ControllerIds:
    """Those of this process for `nqn`. They start afresh once no target holds them."""
    with _lock:
        return _by_nqn.setdefault(nqn, ControllerIds())
