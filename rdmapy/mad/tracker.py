"""Follows connection manager messages as a bystander, and sorts them into exchanges.

A comm ID is unique only on the host that chose it, so ends are looked up by address and ID. A
bystander cannot know what was lost after passing it. It takes each message as received, until a
repeated request and a different answer show that the first answer was not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from rdmapy._base.reject_reason import RejectReason
from rdmapy.mad.exchange import End, Exchange, History, Outcome, Sighting
from rdmapy.mad.header import Mad
from rdmapy.mad.messages import (
    CM_CLASS,
    MESSAGE_TYPES,
    METHOD_SEND,
    Addressed,
    Drep,
    Dreq,
    MessageKind,
    Mra,
    Rep,
    Req,
    Rtu,
    SidrRep,
    SidrReq,
    SidrStatus,
)
from rdmapy.mad.reject import Rej
from rdmapy.mad.states import (
    AWAITING_REPLY,
    AWAITING_RTU,
    OWING_RTU,
    SENDING_REJECT,
    CMState,
    after_receiving_reject,
)

# Far more than the protocol has, so that only a babbling peer's messages go unlisted.
MAX_SIGHTINGS = 64
_LOAD_ALTERNATE_PATH = 0x19
_ALTERNATE_PATH_RESPONSE = 0x1A
_CAN_DISCONNECT = (*AWAITING_RTU, *OWING_RTU, CMState.ESTABLISHED, CMState.DREQ_SENT)


class Observation(NamedTuple):
    """A packed MAD and where it was seen. Copies of one packet have the same `psn`."""

    wire: bytes
    source: str
    destination: str
    psn: int | None = None
    frame: int | None = None
    time: float | None = None


_Handler: TypeAlias = Callable[["Follower", Observation, int, Any], History | None]


class _Side(NamedTuple):
    exchange: History
    own: End
    peer: End

    @property
    def is_client(self) -> bool:
        return self.own is self.exchange.client

    @property
    def opposite(self) -> _Side:
        return _Side(self.exchange, self.peer, self.own)


class Tracker:
    """Pairs connection manager messages with their connections, as the Linux kernel does.

    Feed it the MADs of both directions, in the order in which they were sent. Retransmissions
    join their exchange. It needs no device, and forgets nothing: its memory grows with what
    it is fed.
    """

    def __init__(self) -> None:
        self._core = Follower()

    @property
    def exchanges(self) -> Sequence[Exchange]:
        """Every exchange so far, oldest first."""
        return tuple(self._core.exchanges.values())

    def observe(self, mad: Mad, *, source: str, destination: str) -> Exchange | None:
        """Follow one MAD. `source` and `destination` are any names that tell hosts apart.

        Returns:
            The exchange that `mad` belongs to. None if it is not the connection manager's, if it
            is a REJ that no rule pairs with the connection that it names, or if it confirms or
            closes a connection that was never seen. An answer to a request that was never seen
            starts an exchange with no `request`.
        """
        history = self._core.follow(Observation(mad.pack(), source, destination))
        return None if history is None else self._core.exchanges[history]


class Follower:
    """The work of a `Tracker`."""

    def __init__(self) -> None:
        self.exchanges: dict[History, Exchange] = {}
        self.messages = 0  # retransmissions apart; each may add to what is kept
        # Keys are an address or a transaction ID, with a comm ID. The transaction ID finds
        # an end whose host is answered at another of its addresses.
        self._ends: dict[tuple[str | int, int], _Side] = {}
        self._lookups: dict[tuple[str | int, int], _Side] = {}
        self._by_guid: dict[tuple[int, int], _Side] = {}

    def follow(self, seen: Observation) -> History | None:
        mad = Mad.unpack(seen.wire)
        if mad.mgmt_class != CM_CLASS or mad.method != METHOD_SEND:
            return None
        if mad.attribute_id in (_LOAD_ALTERNATE_PATH, _ALTERNATE_PATH_RESPONSE):
            return self._on_path_change(seen, mad)
        kind = MESSAGE_TYPES.get(mad.attribute_id)
        if kind not in self._HANDLERS:
            return None
        return self._HANDLERS[kind](self, seen, mad.transaction_id, kind.unpack(mad.data))

    def _find(self, address: str, transaction_id: int, comm_id: int) -> _Side | None:
        return self._ends.get((address, comm_id)) or self._ends.get((transaction_id, comm_id))

    def _find_connected(self, seen: Observation, tid: int, message: Addressed) -> _Side | None:
        """The receiver of a message that has to name both ends."""
        side = self._find(seen.destination, tid, message.remote_comm_id)
        return side if side and side.peer.comm_id == message.local_comm_id else None

    def _start(self, client: str, server: str, tid: int, comm_id: int, *, lookup: bool) -> _Side:
        """A new exchange whose request has just arrived. Returns its client."""
        own = End(client, CMState.SIDR_REQ_SENT if lookup else CMState.REQ_SENT, comm_id)
        peer = End(server, CMState.SIDR_REQ_RCVD if lookup else CMState.REQ_RCVD)
        side = _Side(History(own, peer, tid, lookup), own, peer)
        index = self._lookups if lookup else self._ends
        index[client, comm_id] = index[tid, comm_id] = side
        self.exchanges[side.exchange] = Exchange(side.exchange)
        return side

    def _answered(self, seen: Observation, tid: int, comm_id: int) -> _Side:
        """The client that a server's first answer goes to, whether or not its REQ was seen."""
        side = self._find(seen.destination, tid, comm_id)
        return side or self._start(seen.destination, seen.source, tid, comm_id, lookup=False)

    def _accept(self, server: _Side, comm_id: int) -> None:
        exchange = server.exchange
        server.own.comm_id = comm_id
        self._ends[server.own.address, comm_id] = server
        self._ends[exchange.transaction_id, comm_id] = server
        server.own.state, server.peer.state = CMState.REP_SENT, CMState.REP_RCVD
        exchange.outcome = Outcome.UNCONFIRMED

    def _learn_guid(self, side: _Side, guid: int, comm_id: int) -> None:
        side.own.guid = guid
        self._by_guid[guid, comm_id] = side

    def _on_request(self, seen: Observation, tid: int, message: Req | SidrReq) -> History:
        lookup = isinstance(message, SidrReq)
        comm_id = message.local_comm_id if isinstance(message, Req) else message.request_id
        client = (self._lookups if lookup else self._ends).get((seen.source, comm_id))
        if client is None or not _is_same_request(client, seen, tid):
            client = self._start(seen.source, seen.destination, tid, comm_id, lookup=lookup)
        exchange = client.exchange
        if sighting := self._record(client, seen):
            exchange.request = sighting
            if isinstance(message, Req):
                self._learn_guid(client, message.local_ca_guid, comm_id)
        return exchange

    def _on_lookup_reply(self, seen: Observation, tid: int, message: SidrRep) -> History:
        client = (
            self._lookups.get((seen.destination, message.request_id))
            or self._lookups.get((tid, message.request_id))
            or self._start(seen.destination, seen.source, tid, message.request_id, lookup=True)
        )
        exchange = client.exchange
        if sighting := self._record(client.opposite, seen):
            sighting.ignored = exchange.reply is not None and not exchange.asked_again
            if not sighting.ignored:
                found = message.status == SidrStatus.SUCCESS
                exchange.outcome = Outcome.RESOLVED if found else Outcome.UNREACHABLE
                exchange.reply, exchange.asked_again = sighting, False
                client.own.state = client.peer.state = CMState.IDLE
        return exchange

    def _on_acknowledgement(self, seen: Observation, tid: int, message: Mra) -> History | None:
        kind = message.message_acknowledged
        if kind == MessageKind.REQ:
            side: _Side | None = self._answered(seen, tid, message.remote_comm_id)
        else:
            side = self._find_connected(seen, tid, message)
        if side is None:
            return None
        if sighting := self._record(side.opposite, seen):
            if kind == MessageKind.REQ and side.own.state in AWAITING_REPLY:
                side.own.state, side.peer.state = CMState.MRA_REQ_RCVD, CMState.MRA_REQ_SENT
                side.exchange.outcome = Outcome.PENDING
            elif kind == MessageKind.REP and side.own.state in AWAITING_RTU:
                side.own.state, side.peer.state = CMState.MRA_REP_RCVD, CMState.MRA_REP_SENT
            elif kind == MessageKind.OTHER and side.own.state is CMState.ESTABLISHED:
                side.own.heeds_late_reject = False
            else:
                sighting.ignored = True
        return side.exchange

    def _on_reply(self, seen: Observation, tid: int, message: Rep) -> History:
        client = self._answered(seen, tid, message.remote_comm_id)
        server = client.opposite
        if sighting := self._record(server, seen):
            _forget_lost_answer(client)
            sighting.ignored = client.own.state not in AWAITING_REPLY
            if not sighting.ignored:
                client.exchange.reply = sighting
                self._accept(server, message.local_comm_id)
                self._learn_guid(server, message.local_ca_guid, message.local_comm_id)
        return client.exchange

    def _on_ready(self, seen: Observation, tid: int, message: Rtu) -> History | None:
        if (server := self._find_connected(seen, tid, message)) is None:
            return None
        if sighting := self._record(server.opposite, seen):
            sighting.ignored = server.own.state not in AWAITING_RTU
            if not sighting.ignored:
                server.own.state = server.peer.state = CMState.ESTABLISHED
                server.exchange.outcome = Outcome.ESTABLISHED
        return server.exchange

    def _on_disconnect(self, seen: Observation, tid: int, message: Dreq) -> History | None:
        if (side := self._find_connected(seen, tid, message)) is None:
            return None
        exchange = side.exchange
        if sighting := self._record(side.opposite, seen):
            if side.own.state is CMState.DREQ_SENT:  # both asked at once
                side.own.state, side.peer.state = CMState.DREQ_RCVD, CMState.DREQ_RCVD
            elif side.own.state in _CAN_DISCONNECT:
                side.own.state, side.peer.state = CMState.DREQ_RCVD, CMState.DREQ_SENT
                # Only an established end sends a DREQ, so a missing RTU was merely lost.
                exchange.outcome, exchange.disconnect = Outcome.ESTABLISHED, sighting
            else:
                sighting.ignored = True
        return exchange

    def _on_disconnected(self, seen: Observation, tid: int, message: Drep) -> History | None:
        if (side := self._find_connected(seen, tid, message)) is None:
            return None
        if sighting := self._record(side.opposite, seen):
            sighting.ignored = side.own.state not in (CMState.DREQ_SENT, CMState.DREQ_RCVD)
            if not sighting.ignored:
                side.own.state = side.peer.state = CMState.TIMEWAIT
        return side.exchange

    def _on_path_change(self, seen: Observation, mad: Mad) -> History | None:
        side = self._find_connected(seen, mad.transaction_id, Addressed.unpack(mad.data))
        if side is None:
            return None
        if self._record(side.opposite, seen):
            side.own.heeds_late_reject = False
            side.peer.heeds_late_reject = mad.attribute_id == _LOAD_ALTERNATE_PATH
        return side.exchange

    def _on_reject(self, seen: Observation, tid: int, message: Rej) -> History | None:
        receiver = self._find(seen.destination, tid, message.remote_comm_id)
        sender = self._find(seen.source, tid, message.local_comm_id)
        if message.reason == RejectReason.TIMEOUT:
            guid = int.from_bytes(message.raw_info[:8], "big")
            # An end's GUID is unknown if its REQ or REP went by unseen.
            if sender is None or sender.own.guid not in (guid, None):
                sender = self._by_guid.get((guid, message.local_comm_id), sender)
            if sender and sender.own.guid in (guid, None):
                return self._reject(sender.opposite, seen, message, paired=True)
        elif receiver and message.message_rejected == MessageKind.REQ:
            if not _is_repeat(receiver.exchange, seen):
                _forget_lost_answer(receiver)
            return self._reject(receiver, seen, message, paired=receiver.peer.comm_id is None)
        elif receiver:
            paired = (receiver.peer.comm_id or 0) == message.local_comm_id
            return self._reject(receiver, seen, message, paired=paired)
        named = receiver or (sender and sender.opposite)
        if named:
            return self._reject(named, seen, message, paired=False)
        return self._reject(self._start_at_reject(seen, tid, message), seen, message, paired=True)

    def _start_at_reject(self, seen: Observation, tid: int, message: Rej) -> _Side:
        """The receiver of a REJ whose connection is new to us, in the state that it implies."""
        kind = message.message_rejected
        if kind == MessageKind.REP or (kind != MessageKind.REQ and not message.remote_comm_id):
            client = self._start(
                seen.source, seen.destination, tid, message.local_comm_id, lookup=False
            )
            if kind == MessageKind.REP:
                self._accept(client.opposite, message.remote_comm_id)
            return client.opposite
        client = self._answered(seen, tid, message.remote_comm_id)
        if kind != MessageKind.REQ:
            self._accept(client.opposite, message.local_comm_id)
        return client

    def _record(self, sender: _Side, seen: Observation) -> Sighting | None:
        """Note a message. None if it is a retransmission or a copy, which changes no state."""
        exchange, from_client = sender.exchange, sender.is_client
        for sighting in exchange.sightings:
            if sighting.wire == seen.wire and sighting.from_client == from_client:
                if seen.psn is None or seen.psn != sighting.psn:
                    sighting.psn = seen.psn
                    sighting.transmissions += 1
                    if sighting is exchange.request and (exchange.reply or exchange.reject):
                        exchange.asked_again = True
                return None
        sighting = Sighting(seen.wire, from_client, seen.frame, seen.time, seen.psn)
        self.messages += 1
        if len(exchange.sightings) < MAX_SIGHTINGS:
            exchange.sightings.append(sighting)
        if from_client:
            exchange.asked_again = False  # it has moved on from asking
        return sighting

    def _reject(
        self, receiver: _Side, seen: Observation, message: Rej, *, paired: bool
    ) -> History | None:
        exchange, own, peer = receiver
        if sighting := self._record(receiver.opposite, seen):
            following = after_receiving_reject(own.state, message.reason) if paired else None
            if following is None or (
                own.state is CMState.ESTABLISHED and not own.heeds_late_reject
            ):
                sighting.ignored = True
            else:
                own.state = following
                # A sender that we took to be established had missed the RTU, so was in REP_SENT.
                peer.state = SENDING_REJECT.get(peer.state, SENDING_REJECT[CMState.REP_SENT])[1]
                exchange.outcome, exchange.reject = Outcome.REJECTED, sighting
        return exchange if paired else None

    _HANDLERS: ClassVar[dict[type[Any], _Handler]] = {
        Req: _on_request,
        Mra: _on_acknowledgement,
        Rej: _on_reject,
        Rep: _on_reply,
        Rtu: _on_ready,
        Dreq: _on_disconnect,
        Drep: _on_disconnected,
        SidrReq: _on_request,
        SidrRep: _on_lookup_reply,
    }


def _is_same_request(side: _Side, seen: Observation, transaction_id: int) -> bool:
    """False if the client has used its comm ID again for something new."""
    if not side.is_client:
        return False
    if known := side.exchange.request:
        return known.wire == seen.wire
    return side.exchange.transaction_id == transaction_id


def _is_repeat(exchange: History, seen: Observation) -> bool:
    return any(sighting.wire == seen.wire for sighting in exchange.sightings)


def _forget_lost_answer(side: _Side) -> None:
    """A client that went on asking never got its answer, so a new one counts instead."""
    exchange = side.exchange
    if not (side.is_client and exchange.asked_again) or exchange.rejected_by_client:
        return
    if exchange.outcome in (Outcome.UNCONFIRMED, Outcome.REJECTED):
        exchange.outcome, exchange.asked_again = Outcome.UNANSWERED, False
        exchange.reply = exchange.reject = None
        side.own.state, side.peer.state = CMState.REQ_SENT, CMState.REQ_RCVD
        side.peer.comm_id = None
