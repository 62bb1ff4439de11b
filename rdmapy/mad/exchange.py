"""What is known about one connection attempt or datagram look-up."""

from __future__ import annotations

import dataclasses
import enum
from typing import TypeVar

from rdmapy.mad.header import Mad
from rdmapy.mad.messages import CMMessage, Rep, Req, SidrRep, SidrReq
from rdmapy.mad.reject import Rej
from rdmapy.mad.states import CMState

_M = TypeVar("_M", bound=CMMessage)


class Outcome(enum.Enum):
    """How far an `Exchange` got.

    Attributes:
        UNANSWERED: the server sent nothing.
        PENDING: the server acknowledged the request, but neither accepted nor rejected it.
        UNCONFIRMED: the server accepted, but the client did not confirm.
        ESTABLISHED: the connection was made. It may have been closed since.
        REJECTED: one side sent a `Rej`.
        RESOLVED: a look-up found a queue pair.
        UNREACHABLE: a look-up was answered with a failure.
    """

    UNANSWERED = "unanswered"
    PENDING = "pending"
    UNCONFIRMED = "unconfirmed"
    ESTABLISHED = "established"
    REJECTED = "rejected"
    RESOLVED = "resolved"
    UNREACHABLE = "unreachable"


@dataclasses.dataclass(slots=True, eq=False)
class Sighting:
    """A message and its retransmissions. It is kept packed, which takes far less memory."""

    wire: bytes
    from_client: bool
    frame: int | None = None
    time: float | None = None
    psn: int | None = None
    transmissions: int = 1
    ignored: bool = False

    @property
    def mad(self) -> Mad:
        return Mad.unpack(self.wire)

    def read_as(self, kind: type[_M]) -> _M:
        return kind.unpack(self.wire[-kind.SIZE :])


@dataclasses.dataclass(slots=True, eq=False)
class End:
    """The client or the server."""

    address: str
    state: CMState
    comm_id: int | None = None
    guid: int | None = None
    # An established end stops heeding REJs once it has taken part in a change of path.
    heeds_late_reject: bool = True


@dataclasses.dataclass(slots=True, eq=False)
class History:
    """What has been seen of an exchange. The tracker writes it, and `Exchange` shows it."""

    client: End
    server: End
    transaction_id: int
    is_lookup: bool
    outcome: Outcome = Outcome.UNANSWERED
    asked_again: bool = False
    sightings: list[Sighting] = dataclasses.field(default_factory=list)
    request: Sighting | None = None
    reply: Sighting | None = None
    reject: Sighting | None = None
    disconnect: Sighting | None = None

    @property
    def rejected_by_client(self) -> bool:
        return self.reject is not None and self.reject.from_client


class Exchange:
    """One connection attempt or datagram look-up, which a `Tracker` makes and keeps up to date."""

    __slots__ = ("_core",)

    def __init__(self, core: History) -> None:
        self._core = core

    def __repr__(self) -> str:
        return f"<Exchange {self.client!r} to {self.server!r}: {self._core.outcome.value}>"

    @property
    def client(self) -> str:
        """The address that the request came from."""
        return self._core.client.address

    @property
    def server(self) -> str:
        """The address that the request went to."""
        return self._core.server.address

    @property
    def client_state(self) -> CMState:
        """The client's state, if it has received all that was sent to it."""
        return self._core.client.state

    @property
    def server_state(self) -> CMState:
        """The server's state, if it has received all that was sent to it."""
        return self._core.server.state

    @property
    def outcome(self) -> Outcome:
        """How far the exchange has got."""
        return self._core.outcome

    @property
    def request(self) -> Req | SidrReq | None:
        """The request, or None if the tracker saw only what followed it."""
        if (request := self._core.request) is None:
            return None
        return request.read_as(SidrReq) if self._core.is_lookup else request.read_as(Req)

    @property
    def reply(self) -> Rep | SidrRep | None:
        """The server's acceptance, or its answer to a look-up."""
        if (reply := self._core.reply) is None:
            return None
        return reply.read_as(SidrRep) if self._core.is_lookup else reply.read_as(Rep)

    @property
    def reject(self) -> Rej | None:
        """The REJ that ended the attempt."""
        return self._core.reject.read_as(Rej) if self._core.reject else None

    @property
    def rejected_by_client(self) -> bool:
        """Whether there is a `reject` and the client sent it."""
        return self._core.rejected_by_client
