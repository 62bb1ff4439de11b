"""The exchanges of a GSI port that send: each resolves an address, posts, and waits."""

from __future__ import annotations

import math
import struct
import time

from rdmapy._base.checks import instance, unsigned
from rdmapy._base.records import place_of
from rdmapy._base.waiting import Exchange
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

_ID = struct.Struct(">Q")
_ID_START = place_of(Mad, "transaction_id")[0]
_ID_END = _ID_START + _ID.size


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
        return self.request(to, mad, None, None, GSI_QP, DEFAULT_RETRIES, deadline)

    def request(
        self,
        to: Address,
        mad: Mad,
        pkey: int | None,
        pkey_index: int | None,
        qp_number: int,
        retries: int,
        deadline: float,
    ) -> Exchange[Message]:
        packed = instance("mad", mad, Mad).pack()
        if mad.is_response:
            raise ValueError(f"method {mad.method:#x} is a response, which nothing would answer")
        queues, tries = self._queues, 1 + unsigned("retries", retries, 16)
        chosen, sorter, guard = self.choose(pkey, pkey_index), queues.sorter, queues.guard
        pkey, pkey_index = chosen.pkey, chosen.pkey_index
        route = yield from self.route(to, qp_number, deadline)
        begun: list[Transaction] = []
        try:
            transaction = guard.run(sorter.begin, mad, pkey, begun)
            packed = packed[:_ID_START] + _ID.pack(transaction.id) + packed[_ID_END:]
            for sent in range(1, tries + 1):
                yield from self._post(pkey, pkey_index, route, packed, deadline)
                sorter.counts["retries"] += sent > 1
                due, now = _next_try(tries - sent + 1, deadline), -math.inf
                while now < due:
                    yield queues.signal, due
                    guard.run(queues.advance)
                    if transaction.response is not None:
                        return transaction.response
                    with guard.lock:
                        queues.lane_like(pkey, pkey_index)  # raises if the partition has gone
                    now = time.monotonic()
                if now >= deadline:
                    break
        finally:
            if begun:
                insist(sorter.end, begun[0])
        sorter.counts["timeouts"] += 1
        self._addresses.forget(to, qp_number)  # the peer's LID or MAC address may have changed
        raise TimedOut(
            f"{describe(to)} did not respond in time on P_Key {pkey:#06x}, to "
            f"{sent} {'try' if sent == 1 else 'tries'}. {self._explain_silence(pkey)}"
        )

    def _explain_silence(self, pkey: int) -> str:
        queues = self._queues
        if (state := queues.pd.device.port(queues.port).state) != PortState.ACTIVE:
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
        while not (entry := queues.guard.run(queues.try_post, pkey, pkey_index, route, packed)):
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
