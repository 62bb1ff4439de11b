"""What a GSI port hands to its user."""

from __future__ import annotations

import dataclasses
from typing import Any

from rdmapy.mad import Mad
from rdmapy.verbs.enums import CompletionStatus
from rdmapy.verbs.path import Path

GSI_QKEY = 0x80010000
GSI_QP = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Partition:
    """An entry of the P_Key table, and the number of the queue pair that serves it."""

    pkey: int
    pkey_index: int
    qp_number: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Message:
    """A management datagram that has arrived.

    Attributes:
        mad: its contents.
        pkey: the P_Key of the queue pair that received it. The sender's membership may differ.
        pkey_index: where the table had that P_Key.
        source: the way back to the sender, with its `gid` or `lid`.
        source_qp: the queue pair that sent it.
    """

    mad: Mad
    pkey: int
    pkey_index: int
    source: Path
    source_qp: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class SendCompletion:
    """How a send ended. Success means that it left the port, not that it arrived.

    Attributes:
        context: whatever was passed to `send`.
        status: FLUSHED if its queue pair failed or was retired first.
        pkey: the P_Key that it was sent with.
        pkey_index: where the table had that P_Key.
    """

    context: Any
    status: CompletionStatus
    pkey: int
    pkey_index: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class GsiStats:
    """Counts since the port was opened.

    Attributes:
        sent: datagrams posted, retries included.
        received: datagrams that arrived, the discarded ones included.
        retries: requests that were sent again.
        timeouts: requests that got no response.
        stray: responses to nothing that was asked, and datagrams with no way back.
        late: responses to a request that had been given up.
        duplicate: further responses to a request that had been answered.
        short: datagrams of less than 256 bytes.
        overflowed: messages pushed out by newer ones before `receive` took them.
        recoveries: queue pairs brought back from an error.
    """

    sent: int = 0
    received: int = 0
    retries: int = 0
    timeouts: int = 0
    stray: int = 0
    late: int = 0
    duplicate: int = 0
    short: int = 0
    overflowed: int = 0
    recoveries: int = 0
