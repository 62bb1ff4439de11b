"""The 16 bytes that answer a command."""

from __future__ import annotations

from rdmapy._base.records import Record, enumerated, flag, uint
from rdmapy.nvme.wire.status import Status


class Completion(Record, size=16, byte_order="little"):
    """A controller's answer to the command with the same `command_id`.

    Attributes:
        result: dwords 0 and 1, whose meaning depends on the command. Most use only the low one.
        sq_head: how far the controller has consumed the queue; 0xFFFF without flow control.
        phase: reserved on a fabric.
        status: type and code alone, so 0 is success whatever the bits around it say.
        retry_delay: which of the controller's three retry delays to wait for, or 0 for none.
        more: the error log has more about this failure.
        do_not_retry: the same command would fail again.
    """

    result: int = uint(0, 8)
    sq_head: int = uint(8, 2)
    queue_id: int = uint(10, 2)
    command_id: int = uint(12, 2)
    phase: bool = flag(14, bit=0)
    status: Status = enumerated(Status, 14, 2, bits=(11, 1))
    retry_delay: int = uint(15, 1, bits=(5, 4))
    more: bool = flag(15, bit=6)
    do_not_retry: bool = flag(15, bit=7)
