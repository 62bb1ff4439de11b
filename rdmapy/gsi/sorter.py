"""Sorts what arrives: to the request that waits for it, into the stream, or away. No I/O.

Each method decides first, and then makes its changes with no call among them, so that an interrupt
finds all of them made or none.
"""

from __future__ import annotations

import collections
import itertools
import os
from collections.abc import Callable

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
        self.received = 0
        self.counts: dict[str, int] = collections.defaultdict(int)  # a Counter runs Python code
        self.stream: collections.deque[Message] = collections.deque(maxlen=stream_length)
        self._open: dict[int, Transaction] = {}
        # By transaction id: what a response that comes now is counted as.
        self._past: collections.OrderedDict[int, str] = collections.OrderedDict()
        # Queue pair numbers are reused, so a response to an earlier process can arrive here.
        self._ids = itertools.count(int.from_bytes(os.urandom(7), "big") + 1)

    def begin(self, mad: Mad, pkey: int, into: list[Transaction] | None = None) -> Transaction:
        """`into` gets the transaction if, and only if, it has been opened."""
        number = mad.transaction_id
        if number in self._open:
            raise ValueError(
                f"a request with transaction id {number:#x} is still waiting. Leave "
                "transaction_id 0 to have one chosen."
            )
        while not number or number in self._open:
            number = next(self._ids)
        into = [] if into is None else into
        transaction = self._open[number] = Transaction(number, mad.mgmt_class, pkey)
        into.append(transaction)
        return transaction

    def end(self, transaction: Transaction) -> None:
        """May be repeated. Takes no lock, since dropping a coroutine gets here."""
        if self._open.get(transaction.id) is transaction:
            self._past[transaction.id] = "late" if transaction.response is None else "duplicate"
            del self._open[transaction.id]

    def expect(self, transaction_id: int) -> None:
        """Let responses to a plain send into the stream."""
        self._past[transaction_id] = _FOR_THE_STREAM
        self._past.move_to_end(transaction_id)

    def forget_oldest(self) -> None:
        while len(self._past) > _REMEMBERED:
            self._past.popitem(last=False)

    def sort(self, message: Message, taken: Callable[[], object] = lambda: None) -> None:
        """`taken` is called along with the changes, so it has to be written in C."""
        match = self._match(message) if message.mad.is_response else _FOR_THE_STREAM
        if isinstance(match, Transaction):
            match.response = message
            self.received += 1
            taken()
        elif match == _FOR_THE_STREAM:
            self.counts["overflowed"] += len(self.stream) == self.stream.maxlen
            self.stream += (message,)
            self.received += 1
            taken()
        else:
            self.discard(match, taken)

    def discard(self, count_as: str, taken: Callable[[], object]) -> None:
        self.counts[count_as] += 1
        self.received += 1
        taken()

    def _match(self, response: Message) -> Transaction | str:
        """The request that waits for it, or else what it counts as."""
        mad = response.mad
        transaction = self._open.get(mad.transaction_id)
        if transaction is None:
            return self._past.get(mad.transaction_id, "stray")
        other_partition = (response.pkey ^ transaction.pkey) & PARTITION_BITS
        if other_partition or mad.mgmt_class != transaction.mgmt_class:
            return "stray"
        return transaction if transaction.response is None else "duplicate"
