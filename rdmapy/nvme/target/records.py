"""What a target saw. A command is kept as it came, and decoded only when someone asks."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from rdmapy.nvme.wire.cm import CMRequest
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.describe import describe_command
from rdmapy.nvme.wire.status import Status, answer_to


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeenRequest:
    """A host's request for a connection, that is, for a queue.

    Attributes:
        request: its private data, decoded.
        private_data: the same as it came, with the zeros that pad it.
        peer: the host's address and port.
        time: when the target took it up, by `time.monotonic`.
        rejected_with: the private data of the reject, or None if it was not rejected.
        port_id: the `id` of the `TargetPort` that it came to.
    """

    request: CMRequest
    private_data: bytes = dataclasses.field(repr=False)
    peer: tuple[str, int]
    time: float
    rejected_with: bytes | None = None
    port_id: int = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeenCommand:
    """A command that reached the target. It prints as a line for a failure report.

    Attributes:
        command: every field, as the host sent it.
        queue_id: its queue; 0 is the admin queue.
        controller_id: None until a Connect has succeeded.
        host_nqn: None until the data of a Connect has been read, as is `subsystem`.
        time: when the target took it up, by `time.monotonic`. Up to eight commands that were
            waiting together share the time of the first.
        status: what it was answered with, or None if it had no answer when you asked.
        port_id: the `id` of the `TargetPort` that it came to.
    """

    command: Command
    queue_id: int
    controller_id: int | None
    host_nqn: str | None
    subsystem: str | None
    time: float
    status: Status | None
    port_id: int = 1

    def __str__(self) -> str:
        outcome = "no answer" if self.status is None else self.status.text
        command = describe_command(self.command, admin=not self.queue_id)
        return f"queue {self.queue_id}: {command}: {outcome}"


class Origin(NamedTuple):
    """What all the commands of a queue have in common."""

    queue_id: int
    controller_id: int | None = None
    host_nqn: str | None = None
    subsystem: str | None = None
    port_id: int = 1


# The cheapest record that can be changed: the command's bytes, its origin, its time, its status.
Entry = list[Any]
ORIGIN, STATUS = 1, 3


def decode(entry: Entry) -> SeenCommand:
    raw, origin, time, status = entry
    command = Command.unpack(raw)
    if status is not None:
        status = answer_to(command, status & 0x7FF)
    return SeenCommand(command=command, time=time, status=status, **origin._asdict())
