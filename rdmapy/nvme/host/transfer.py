"""One call's I/O, which may take several commands."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from rdmapy._base.waiting import Exchange
from rdmapy.errors import RegistrationError
from rdmapy.nvme.host.errors import CommandError
from rdmapy.nvme.host.request import Request
from rdmapy.nvme.transport.queue_core import Capsule, QueueCore

# Enough to keep a link busy, with little memory locked at a time.
_AT_ONCE = 4


def transfer(core: QueueCore, capsules: Iterable[Capsule], deadline: float) -> Exchange[bytes]:
    """Run the commands and join what they read. After this the target has none of their memory."""
    out: collections.deque[Request] = collections.deque()
    parts: list[bytes] = []

    def finish_oldest() -> Exchange[None]:
        parts.append((yield from out[0]._wait(deadline))._data)
        out.popleft()

    try:
        try:
            for capsule in capsules:
                if len(out) == _AT_ONCE:
                    yield from finish_oldest()
                while True:
                    try:
                        out.append((yield from core.submit_in_turn(capsule, deadline)))
                        break
                    except RegistrationError:  # at the locked-memory limit, go with fewer at once
                        if not out:
                            raise
                    yield from finish_oldest()
            while out:
                yield from finish_oldest()
        except CommandError:
            for request in out:  # one refusal is no reason to lose the controller
                yield from core.finished(request, deadline)
            raise
    except BaseException:
        for request in out:
            core.give_up(request)
        raise
    return b"".join(parts)
