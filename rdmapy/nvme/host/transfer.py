"""One call's I/O, which may take several commands."""

from __future__ import annotations

import errno
from collections.abc import Iterable

from rdmapy._base.waiting import Exchange
from rdmapy.errors import RegistrationError
from rdmapy.nvme.host.errors import CommandError
from rdmapy.nvme.host.queue_core import QueueCore, Sent
from rdmapy.nvme.transport import insist
from rdmapy.nvme.transport.capsule import Capsule

# Enough to keep a link busy, with little memory locked at a time.
_AT_ONCE = 4


def transfer(core: QueueCore, capsules: Iterable[Capsule], deadline: float) -> Exchange[bytes]:
    """Run the commands and join what they read. After this the target has none of their memory."""
    out: list[Sent] = []
    parts: list[bytes] = []

    def finish_oldest() -> Exchange[None]:
        parts.append((yield from core.wait(out[0], deadline)).data)
        del out[0]

    def submit(capsule: Capsule) -> Exchange[None]:
        """At the locked-memory limit, go with fewer commands at once, then with shorter ones."""
        if len(out) == _AT_ONCE:
            yield from finish_oldest()
        while True:
            try:
                yield from core.submit_in_turn(capsule, deadline, out)
                return
            except RegistrationError as error:
                if not out and (error.errno != errno.ENOMEM or capsule.blocks < 2):
                    raise
            if not out:
                break
            yield from finish_oldest()
        for half in capsule.halves():
            yield from submit(half)

    try:
        try:
            for capsule in capsules:
                yield from submit(capsule)
            for _ in range(len(out)):
                yield from finish_oldest()
        except CommandError:
            for sent in out:  # one refusal is no reason to lose the controller
                yield from core.finished(sent, deadline)
            raise
    except BaseException:
        insist(core.give_up, out)
        raise
    return b"".join(parts)
