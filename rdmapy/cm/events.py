"""Events of the connection manager."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from rdmapy._base.enums import OpenIntEnum
from rdmapy.errors import RdmaError
from rdmapy.verbs.path import Path

if TYPE_CHECKING:
    from rdmapy.cm.identifier import CMId


class CMEventType(OpenIntEnum):
    """What the connection manager reports."""

    ADDRESS_RESOLVED = 0
    ADDRESS_ERROR = 1
    ROUTE_RESOLVED = 2
    ROUTE_ERROR = 3
    CONNECT_REQUEST = 4
    CONNECT_RESPONSE = 5
    CONNECT_ERROR = 6
    UNREACHABLE = 7
    REJECTED = 8
    ESTABLISHED = 9
    DISCONNECTED = 10
    DEVICE_REMOVAL = 11
    MULTICAST_JOIN = 12
    MULTICAST_ERROR = 13
    ADDRESS_CHANGE = 14
    TIMEWAIT_EXIT = 15


@dataclasses.dataclass(frozen=True, kw_only=True)
class CMEvent:
    """An event, copied and acknowledged already.

    Attributes:
        id: whom it is about. A CONNECT_REQUEST brings a new id, which is yours to answer and close.
        listener: the id that such a request came to.
        status: 0, a negative errno, or the reason of a reject.
        error: for an event that reports a failure, the error that explains it.
        private_data: the peer's, with the zeros that the wire pads it with.
        responder_resources: the reads that the peer may have in flight towards us.
        initiator_depth: the reads that we may have in flight towards the peer.
        qp_number: the peer's queue pair.
        path: with `qp_number` and `qkey`, where datagrams go after a look-up or a multicast join.
    """

    type: CMEventType
    id: CMId
    listener: CMId | None = None
    status: int = 0
    error: RdmaError | None = None
    private_data: bytes = b""
    responder_resources: int = 0
    initiator_depth: int = 0
    qp_number: int = 0
    qkey: int = 0
    path: Path | None = None
