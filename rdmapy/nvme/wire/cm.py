"""The private data that a queue's connection is asked for, accepted or rejected with."""

from __future__ import annotations

from rdmapy._base.enums import OpenIntEnum
from rdmapy._base.records import Record, enumerated, uint

DEFAULT_PORT = 4420
ADMIN_QUEUE_DEPTH = 32


class CMStatus(OpenIntEnum):
    """Why a target rejected a queue's connection."""

    INVALID_LENGTH = 1
    INVALID_RECORD_FORMAT = 2
    INVALID_QUEUE_ID = 3
    INVALID_HOST_SQ_SIZE = 4
    INVALID_HOST_RQ_SIZE = 5
    NO_RESOURCES = 6
    INVALID_IRD = 7
    INVALID_ORD = 8
    INVALID_CONTROLLER_ID = 9

    @property
    def text(self) -> str:
        """The words that Linux logs for this status, such as "invalid record format"."""
        return _LINUX_WORDS.get(int(self)) or super().text


_LINUX_WORDS = {6: "resource not found", 8: "Invalid ORD"}


class CMRequest(Record, size=32, byte_order="little"):
    """A host's request for a queue. The defaults ask for an admin queue of 32 commands.

    Attributes:
        record_format: 0 is the only format defined.
        queue_id: 0 for the admin queue.
        host_rq_size: HRQSIZE, the completions that the host can receive.
        host_sq_size: HSQSIZE, the commands that the host may have outstanding, minus one.
        controller_id: for an I/O queue, its controller. Older hosts leave it 0.
    """

    record_format: int = uint(0, 2)
    queue_id: int = uint(2, 2)
    host_rq_size: int = uint(4, 2, default=ADMIN_QUEUE_DEPTH)
    host_sq_size: int = uint(6, 2, default=ADMIN_QUEUE_DEPTH - 1)
    controller_id: int = uint(8, 2)


class CMReply(Record, size=32, byte_order="little"):
    """A target's acceptance of a queue.

    Attributes:
        record_format: 0 is the only format defined.
        controller_rq_size: CRQSIZE, the commands that the target can receive.
    """

    record_format: int = uint(0, 2)
    controller_rq_size: int = uint(2, 2, default=ADMIN_QUEUE_DEPTH)


class CMReject(Record, size=4, byte_order="little"):
    """A target's refusal of a queue."""

    record_format: int = uint(0, 2)
    status: CMStatus = enumerated(CMStatus, 2, 2, default=CMStatus.NO_RESOURCES)


def reject_status(private_data: bytes | bytearray | memoryview) -> CMStatus | None:
    """The status in the private data of a consumer reject, or None if it holds none.

    The fabric pads private data with zeros, so status 0 means that the target sent nothing.
    Bytes in another record format are some other protocol's.
    """
    if len(private_data) < CMReject.SIZE:
        return None
    reject = CMReject.unpack(private_data)
    return reject.status if reject.record_format == 0 and reject.status else None
