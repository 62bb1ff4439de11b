"""The side that measures."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Iterator

from rdmapy._base.checks import integer
from rdmapy.bench import protocol
from rdmapy.cm.session import QueueSizes
from rdmapy.errors import CompletionError, ProtocolError
from rdmapy.measure.calling import Caller
from rdmapy.measure.series import Statistics
from rdmapy.verbs.batch import Batch
from rdmapy.verbs.handle import quiet
from rdmapy.verbs.requests import Read, Write

OPERATIONS: dict[str, type[Read | Write]] = {"write": Write, "read": Read}
# Several batches take turns, so that the adapter has work while Python posts one again.
_BATCHES, _BATCH_REQUESTS, _BATCH_BYTES = 4, 64, 1 << 20
_QUEUE_SIZES = QueueSizes(
    max_send_wr=_BATCHES * (_BATCH_REQUESTS + 1), max_recv_wr=1, max_send_sge=1
)


@dataclasses.dataclass(frozen=True)
class Throughput:
    operations: int
    seconds: float


class Client(Caller):
    """A connection to a benchmark server, for transfers of up to `largest` bytes."""

    def __init__(
        self,
        host: str,
        port: int,
        *,
        largest: int,
        source: str | None = None,
        traffic_class: int | None = None,
        timeout: float,
    ) -> None:
        self._largest = integer("the size", largest, 1, protocol.LARGEST_SIZE)
        self._timeout, request = timeout, protocol.pack_request(largest)
        super().__init__(
            host,
            port,
            _QUEUE_SIZES,
            timeout,
            private_data=request,
            source=source,
            traffic_class=traffic_class,
        )

    def _begin(self) -> None:
        session = self._session
        self._remote = protocol.unpack_reply(session.name, session.private_data, self._largest)
        # On iWARP, the answer to a read is a write by the peer.
        access = session.fabric.read_sink
        self._local = quiet(session.pd.allocate(self._largest, access))

    def verify(self, size: int) -> None:
        """Write random bytes and read them back: the speed of a link that corrupts is no use."""
        view, pattern = self._local[:size].view, os.urandom(size)
        with self._explaining_failures():
            view[:] = pattern
            self._batch("write", size, 1).post().wait(timeout=self._timeout)
            view[:] = bytes(size)
            self._batch("read", size, 1).post().wait(timeout=self._timeout)
        if view.tobytes() != pattern:
            raise ProtocolError(f"{size} bytes written to {self._session.name} came back changed")

    def latency(self, operation: str, size: int, seconds: float) -> Statistics:
        """From post to completion, which is a round trip, of one transfer at a time."""
        batch, statistics = self._batch(operation, size, 1), Statistics()
        clock, timeout = time.perf_counter, self._timeout
        end = clock() + seconds
        with self._explaining_failures():
            while True:
                began = clock()
                batch.post().wait(timeout=timeout)
                now = clock()
                statistics.add(now - began)
                if now >= end:
                    return statistics

    def throughput(self, operation: str, size: int, seconds: float) -> Throughput:
        """With the queue kept full for `seconds`, and then drained."""
        length = max(1, min(_BATCH_REQUESTS, _BATCH_BYTES // size))
        batches = [self._batch(operation, size, length) for _ in range(_BATCHES)]
        clock, timeout, posted = time.perf_counter, self._timeout, 0
        began = clock()
        with self._explaining_failures():
            for batch in itertools.cycle(batches):
                batch.wait(timeout=timeout)  # one that was never posted counts as finished
                if posted and clock() - began >= seconds:
                    break
                batch.post()
                posted += length
            for batch in batches:
                batch.wait(timeout=timeout)
        return Throughput(posted, clock() - began)

    def _batch(self, operation: str, size: int, length: int) -> Batch:
        requests = [OPERATIONS[operation](self._local[:size], self._remote)] * length
        if operation == "write" and not self._session.fabric.has_paths:
            # On iWARP a write is done once it is sent. A read cannot overtake it.
            requests.append(Read(self._local[:1], self._remote))
        return self._session.qp.prepare(requests)

    @contextlib.contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except CompletionError as error:
            raise self._session.error(error.work) from None
