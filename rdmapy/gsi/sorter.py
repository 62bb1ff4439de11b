"""Sorts what arrives: to the request that waits for it, into the stream, or away. No I/O."""

from __future__ import annotations

import collections
import itertools
import os

from rdmapy.gsi.records import Message
from rdmapy.gsi.table import PARTITION_BITS
from rdmapy.mad import Mad

_REMEMBERED = 4096
_FOR_THE_STREAM = ""


class Transaction:
    """A request that waits for its response."""

    __slots__ = ("id", "mgmt_class", "pkey", "response")

    def __init__(self, transaction_id: int, mgmt_class: int, pkey: int) -> None:
        self.id = transaction_id
        self.mgmt_class = mgmt_class
        self.pkey = pkey
        self.response: Message | None = None


class Sorter:
    def __init__(self, stream_length: int) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self.stream: collections.deque[Message] = collections.deque(maxlen=stream_length)
        self._open: dict[int, Transaction] = {}
        # By transaction id: what a response that comes now is counted as.
        self._past: collections.OrderedDict[int, str] = collections.OrderedDict()
        # Queue pair numbers are reused, so a response to an earlier process can arrive here.
        self._ids = itertools.count(int.from_bytes(os.urandom(7), "big") + 1)

    def begin(self, mad: Mad, pkey: int) -> Transaction:
        number = mad.transaction_id
        if number in self._open:
            raise ValueError(
                f"a request with transaction id {number:#x} is still waiting. Leave "
                "transaction_id 0 to have one chosen."
            )
        while not number or number in self._open:
            number = next(self._ids)
        transaction = self._open[number] = Transaction(number, mad.mgmt_class, pkey)
        return transaction

    def end(self, transaction: Transaction) -> None:
        """Takes no lock, since dropping a coroutine gets here. Each step leaves things in order."""
        self._past[transaction.id] = "late" if transaction.response is None else "duplicate"
        del self._open[transaction.id]

    def expect(self, transaction_id: int) -> None:
        """Let responses to a plain send into the stream."""
        self._past[transaction_id] = _FOR_THE_STREAM
        self._past.move_to_end(transaction_id)

    def forget_oldest(self) -> None:
        while len(self._past) > _REMEMBERED:
            self._past.popitem(last=False)

    def sort(self, message: Message) -> None:
        discard_as = self._match(message) if message.mad.is_response else _FOR_THE_STREAM
        if discard_as == _FOR_THE_STREAM:
            self.counts["overflowed"] += len(self.stream) == self.stream.maxlen
            self.stream.append(message)
        elif discard_as is not None:
            self.counts[discard_as] += 1

    def _match(self, response: Message) -> str | None:
        """None if a request has taken it."""
        mad = response.mad
        transaction = self._open.get(mad.transaction_id)
        if transaction is None:
            return self._past.get(mad.transaction_id, "stray")
        other_partition = (response.pkey ^ transaction.pkey) & PARTITION_BITS
        if other_partition or mad.mgmt_class != transaction.mgmt_class:
            return "stray"
        if transaction.response is not None:
            return "duplicate"
        transaction.response = response
        return None
