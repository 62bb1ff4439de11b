"""The exchanges of a GSI port that send: each resolves an address, posts, and waits."""

from __future__ import annotations

import math
import struct
import time

from rdmapy._base.checks import instance, unsigned
from rdmapy._base.core import core_of
from rdmapy._base.records import place_of
from rdmapy._base.waiting import Exchange, run
from rdmapy.errors import CompletionError, TimedOut
from rdmapy.gsi.addresses import Address, AddressBook, Route, describe
from rdmapy.gsi.fan_out import FanOut
from rdmapy.gsi.records import GSI_QP, Message, Partition
from rdmapy.gsi.send_order import Entry
from rdmapy.gsi.sorter import Transaction
from rdmapy.gsi.table import FULL_MEMBER
from rdmapy.mad import Mad
from rdmapy.verbs.enums import PortState
from rdmapy.verbs.handle import insist
from rdmapy.verbs.path import Path

DEFAULT_RETRIES = 7
_RETRY_SECONDS_WITHOUT_TIMEOUT = 1.0
_LINGER_SECONDS = 0.001

_ID = struct.Struct(">Q")
_ID_START = place_of(Mad, "transaction_id")[0]
_ID_END = _ID_START + _ID.size


class Request:
    """The arguments of one, and how far it has got. `partition` is set with its transaction."""

    __slots__ = (
        "begun", "mad", "packed", "partition", "pkey", "pkey_index", "qp_number", "route", "to",
        "tries",
    )  # fmt: skip

    partition: Partition
    route: Route

    def __init__(
        self,
        to: Address,
        mad: Mad,
        pkey: int | None = None,
        pkey_index: int | None = None,
        qp_number: int = GSI_QP,
        retries: int = DEFAULT_RETRIES,
    ) -> None:
        self.packed = (mad if type(mad) is Mad else instance("mad", mad, Mad)).pack()
        if mad.is_response:
            raise ValueError(f"method {mad.method:#x} is a response, which nothing would answer")
        if type(retries) is not int or retries >> 16:
            retries = unsigned("retries", retries, 16)
        self.tries = 1 + retries
        self.to, self.mad, self.qp_number = to, mad, qp_number
        self.pkey, self.pkey_index = pkey, pkey_index
        self.begun: list[Transaction] = []


class PortCore:
    def __init__(self, queues: FanOut, addresses: AddressBook) -> None:
        self._queues, self._addresses = queues, addresses

    def choose(self, pkey: int | None, pkey_index: int | None) -> Partition:
        with self._queues.handle, self._queues.guard.lock:
            return self._queues.lane_for(pkey, pkey_index).partition

    def route(self, to: Address, qp_number: int, deadline: float) -> Exchange[Route]:
        self._queues.handle.check_open()
        return self._addresses.known(to, qp_number) or (
            yield from self._addresses.resolve(to, qp_number, self._ask, deadline)
        )

    def _ask(self, to: Path, mad: Mad, deadline: float) -> Exchange[Message]:
        return self.request(Request(to, mad), deadline)

    def request(self, request: Request, deadline: float) -> Exchange[Message]:
        self.choose(request.pkey, request.pkey_index)  # resolving is slow, and would hide that
        route = yield from self.route(request.to, request.qp_number, deadline)
        try:
            posted = self._queues.guard.run(self._begin, request, route)
            return (yield from self._response(request, posted, deadline))
        finally:
            if request.begun:
                insist(self._queues.sorter.end, request.begun[0])

    def request_blocking(self, request: Request, deadline: float) -> Message:
        """`request`, with no exchange if the address is known and the response comes quickly."""
        queues = self._queues
        if (route := self._addresses.known(request.to, request.qp_number)) is None:
            return run(self.request(request, deadline))
        try:
            posted = queues.guard.run(self._begin, request, route)
            transaction = request.begun[0]
            if posted:
                # Briefly, since it does not notice all that `_response` does.
                soon = time.monotonic() + _LINGER_SECONDS
                queues.linger(soon if soon < deadline else deadline)
                queues.guard.run(queues.advance)
            return transaction.response or run(self._response(request, posted, deadline))
        finally:
            if request.begun:
                insist(queues.sorter.end, request.begun[0])

    def _begin(self, request: Request, route: Route) -> bool:
        """Open the transaction. Returns whether there was room to post the first try."""
        queues, packed = self._queues, request.packed
        queues.advance()
        lane = queues.lane_for(request.pkey, request.pkey_index)
        transaction = queues.sorter.begin(request.mad, lane.partition.pkey, request.begun)
        request.packed = packed[:_ID_START] + _ID.pack(transaction.id) + packed[_ID_END:]
        request.partition, request.route = lane.partition, route
        return queues.post(lane, route, request.packed) is not None

    def _response(self, request: Request, posted: bool, deadline: float) -> Exchange[Message]:
        queues, counts, (transaction,) = self._queues, self._queues.sorter.counts, request.begun
        pkey, pkey_index = request.partition.pkey, request.partition.pkey_index
        for sent in range(1, request.tries + 1):
            if sent > 1 or not posted:
                yield from self._post(pkey, pkey_index, request.route, request.packed, deadline)
                counts["retries"] += sent > 1
            due, now = _next_try(request.tries - sent + 1, deadline), -math.inf
            while now < due:
                yield queues.signal, due
                queues.guard.run(queues.advance)
                if transaction.response is not None:
                    return transaction.response
                with queues.guard.lock:
                    queues.lane_like(pkey, pkey_index)  # raises if the partition has gone
                now = time.monotonic()
            if now >= deadline:
                break
        counts["timeouts"] += 1
        # The peer's LID or MAC address may have changed.
        self._addresses.forget(request.to, request.qp_number)
        raise TimedOut(
            f"{describe(request.to)} did not respond in time on P_Key {pkey:#06x}, to "
            f"{sent} {'try' if sent == 1 else 'tries'}. {self._explain_silence(pkey)}"
        )

    def _explain_silence(self, pkey: int) -> str:
        queues = self._queues
        if (state := core_of(queues.pd.device).port(queues.port).state) != PortState.ACTIVE:
            return f"The state of {queues.name} is {state.name}."
        if not pkey & FULL_MEMBER:
            return "This port is a limited member, so it reaches only full members."
        return "It may be down, or not be a member of that partition."

    def reply(self, request: Message, packed: bytes, deadline: float) -> Exchange[None]:
        queues = self._queues
        route = yield from self.route(request.source, request.source_qp, deadline)
        entry = yield from self._post(request.pkey, request.pkey_index, route, packed, deadline)
        while True:
            queues.guard.run(queues.advance)
            if entry.completed:
                break
            if time.monotonic() >= deadline:
                raise TimedOut(f"the reply to {request.source} has not left in time")
            yield queues.signal, deadline
        if status := entry.status:
            message = f"the reply to {request.source} failed: status {status} ({status.text})"
            raise CompletionError(message, status=status)

    def _post(
        self, pkey: int, pkey_index: int, route: Route, packed: bytes, deadline: float
    ) -> Exchange[Entry]:
        queues = self._queues
        while not (entry := queues.guard.run(queues.post_like, pkey, pkey_index, route, packed)):
            if time.monotonic() >= deadline:
                raise TimedOut(f"the send ring of {queues.name} stayed full; raise send_depth")
            yield queues.signal, deadline
        return entry


def _next_try(shares: int, deadline: float) -> float:
    """When the try that has just been sent has had its share of the time that is left."""
    if shares == 1:
        return deadline
    now = time.monotonic()
    if deadline == math.inf:
        return now + _RETRY_SECONDS_WITHOUT_TIMEOUT
    return now + (deadline - now) / shares
