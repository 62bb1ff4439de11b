"""The queue pairs of a GSI port, and the completion queue, ring and buffers that they share.

It is apart from the public `GsiPort` so that the port's handle can hold it without keeping that
alive. Callers hold `lock`, except where a method says otherwise.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import logging
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from rdmapy._base.checks import unsigned
from rdmapy._base.core import core_of
from rdmapy._base.host import errno_error
from rdmapy.buffers.pool import BufferPool
from rdmapy.errors import AddressError, ClosedError, RdmaError, TransitionError, VerbsError
from rdmapy.gsi import table
from rdmapy.gsi.records import Message, Partition
from rdmapy.gsi.ring import Entry, SendRing
from rdmapy.gsi.sorter import Sorter
from rdmapy.mad import Mad
from rdmapy.verbs.address_handle import Destination
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.device import Device
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.enums import Opcode, QPState, QPType
from rdmapy.verbs.handle import handle_of, quiet
from rdmapy.verbs.posting import Receiving
from rdmapy.verbs.queue_pair import QueuePair
from rdmapy.verbs.work import GRH_SIZE, Work

_log = logging.getLogger("rdmapy.gsi")

_SHORTEST_STREAM = 1024


class _Receives:
    """The pooled buffers of one receive queue."""

    def __init__(self, pd: ProtectionDomain, queue: Receiving, depth: int) -> None:
        self.queue = queue
        self.pool = quiet(BufferPool(pd, size=GRH_SIZE + Mad.SIZE, count=depth))
        self._buffers = [self.pool.acquire() for _ in range(depth)]
        self.idle = self._buffers[:]

    def post(self) -> None:
        while self.idle and not self.queue.closed:
            self.queue.post_recv(self.idle.pop(), context=self)


class Lane(NamedTuple):
    """One entry of the table in use."""

    partition: Partition
    qp: QueuePair
    receives: _Receives


class FanOut:
    def __init__(
        self, device: Device, port: int, qkey: int, send_depth: int, recv_depth: int, length: int
    ) -> None:
        """`length` is that of the table."""
        self.name = f"port {port} of {device.name}"
        self.lock = threading.RLock()
        self.ring = SendRing(send_depth)
        self.sorter = Sorter(max(recv_depth, _SHORTEST_STREAM))
        self.lanes: dict[int, Lane] = {}
        self.failures: dict[int, RdmaError] = {}
        self.breakdown = ""  # why nothing works any more
        self._port, self._qkey, self._recv_depth = port, qkey, recv_depth
        self._entries: Mapping[int, int] = {}
        self._by_partition: dict[int, Lane] = {}
        self._by_qp: dict[int, Lane] = {}
        self._ailing: set[int] = set()  # queue pair numbers, added in any thread without the lock
        self._finished: list[Work] = []
        limits = device.limits
        # With a shared receive queue, a partition costs a queue pair and nothing else.
        receives = recv_depth * (1 if limits.max_srq_wr else max(length, 1))
        with contextlib.ExitStack() as undo:
            self._cq = quiet(device.create_cq(min(send_depth + receives, limits.max_cq_size)))
            undo.callback(self._cq.close)
            self.signal = core_of(self._cq)
            self.pd = pd = undo.enter_context(quiet(device.create_pd()))
            self._send_pool = quiet(BufferPool(pd, size=Mad.SIZE, count=send_depth))
            self._send_buffers: list[Buffer] = []
            self._srq, self._shared = None, None
            if limits.max_srq_wr:
                self._srq = quiet(pd.create_srq(self._cq, max_recv_wr=recv_depth))
                self._shared = _Receives(pd, self._srq, recv_depth)
                self._shared.post()
            undo.pop_all()

    def close(self) -> None:
        """Without the lock, once nobody is using it."""
        for _, lane in sorted(self.lanes.items()):
            lane.qp.close()
        self.pd.close()
        self._cq.close()

    def lane_for(self, pkey: int | None, pkey_index: int | None) -> Lane:
        if pkey_index is not None:
            if pkey is not None:
                raise ValueError("give pkey or pkey_index, not both")
            lane = self.lanes.get(unsigned("pkey_index", pkey_index, 16))
        elif pkey is not None:
            lane = self._by_partition.get(unsigned("pkey", pkey, 16) & table.PARTITION_BITS)
        else:
            lane = self._by_partition.get(table.DEFAULT_PARTITION)
            lane = lane or self.lanes.get(min(self.lanes, default=0))
        if lane is None:
            raise table.unknown_pkey(self.name, pkey, pkey_index, self._entries, self.failures)
        return lane

    def lane_like(self, pkey: int, pkey_index: int) -> Lane:
        """That very entry or, if the table has changed, another of the same partition."""
        lane = self.lanes.get(pkey_index)
        return lane if lane and lane.partition.pkey == pkey else self.lane_for(pkey, None)

    def post(
        self, lane: Lane, to: Destination, packed: bytes, context: Any = None, *, reported: bool
    ) -> Entry:
        entry = Entry(lane.partition, context, reported=reported)
        self.ring.add(entry)
        try:
            buffer = self._send_buffers.pop() if self._send_buffers else self._send_pool.acquire()
            buffer.view[: Mad.SIZE] = packed
            lane.qp.post_send(buffer, to=to, context=entry)
        except BaseException:
            self.ring.withdraw(entry)
            raise
        self.sorter.counts["sent"] += 1
        self.sorter.forget_oldest()
        return entry

    def advance(self) -> None:
        """Deal with all that has finished or failed."""
        self._take_finished()
        if self._srq is not None and not self.breakdown:
            self.breakdown = core_of(self._srq).health.reason
        if self.breakdown:
            handle_of(self._cq).check_open()
            raise VerbsError(f"{self.name} has stopped: {self.breakdown}", errno=errno.EIO)
        while self._ailing:
            if lane := self._by_qp.get(self._ailing.pop()):
                self._recover(lane)
            elif self._shared is not None:
                self._shared.post()

    def _take_finished(self) -> None:
        finished = self._finished  # kept here, so that Ctrl-C does not lose the rest
        finished[:0] = self._cq.poll()[::-1]
        while finished:
            work = finished.pop()
            assert work.status is not None
            assert isinstance(work.buffer, Buffer)
            if work.opcode is Opcode.SEND:
                self._send_buffers.append(work.buffer)
                self.ring.finish(work.context, work.status)
                continue
            receives: _Receives = work.context
            receives.idle.append(work.buffer)
            if work.status:
                self._ailing.add(work.qp_number or 0)
            else:
                self._take_arrival(work)
                receives.post()

    def _take_arrival(self, work: Work) -> None:
        counts = self.sorter.counts
        counts["received"] += 1
        lane, source_qp = self._by_qp.get(work.qp_number or 0), work.source_qp
        if work.length < GRH_SIZE + Mad.SIZE:
            counts["short"] += 1
            return
        source = None
        if lane is not None:
            with contextlib.suppress(AddressError):
                source = lane.qp.reply_path(work)
        if lane is None or source is None or source_qp is None:
            counts["stray"] += 1
            return
        self.sorter.sort(
            Message(
                mad=Mad.unpack(work.data),
                pkey=lane.partition.pkey,
                pkey_index=lane.partition.pkey_index,
                source=source,
                source_qp=source_qp,
            )
        )

    def _recover(self, lane: Lane) -> None:
        """Reset the queue pair rather than replace it, because peers know its number."""
        qp, partition = lane.qp, lane.partition
        try:
            if qp.state != QPState.RTS:
                # After a failed send, hardware stops only the send queue. This stops both.
                qp.modify(state=QPState.ERROR)
                qp.modify(state=QPState.RESET)
                qp._initialize(partition.pkey_index)
                self.sorter.counts["recoveries"] += 1
                _log.info("%s: recovered the queue pair of P_Key %#06x", self.name, partition.pkey)
                self._take_finished()
                self._ailing.discard(partition.qp_number)
            lane.receives.post()
        except VerbsError as error:
            self._remove(lane)
            self._report(partition.pkey_index, error)
            _log.warning("%s: P_Key %#06x is unusable: %s", self.name, partition.pkey, error)

    def follow(self, entries: Mapping[int, int]) -> None:
        """Make the queue pairs match `entries`. Call it without the lock, in one thread at a time.

        Making a queue pair is slow, so other threads go on sending meanwhile.
        """
        with contextlib.ExitStack() as locked:
            locked.enter_context(self.lock)
            self.advance()
            self._entries, self.failures = entries, {}
            old = [lane for i, lane in self.lanes.items() if entries.get(i) != lane.partition.pkey]
            for lane in old:
                self._remove(lane)
            # A partition that only moves, or changes membership, must not seem gone meanwhile.
            kept = {pkey & table.PARTITION_BITS for pkey in entries.values()}
            if not any(lane.partition.pkey & table.PARTITION_BITS in kept for lane in old):
                locked.close()
            self._add_missing()
        if self.lanes:
            for index, error in self.failures.items():
                _log.warning("%s: P_Key %#06x is unusable: %s", self.name, entries[index], error)

    def _add_missing(self) -> None:
        made = {}
        try:
            for index, pkey in self._entries.items():
                if index in self.lanes:
                    continue
                try:
                    made[index] = self._make_lane(index, pkey)
                except ClosedError:
                    raise
                except RdmaError as error:
                    self._report(index, error)
        finally:
            with self.lock:
                self.lanes.update(made)
                self._index_lanes()
                for lane in made.values():
                    lane.receives.post()

    def _make_lane(self, index: int, pkey: int) -> Lane:
        qp = self.pd.create_qp(
            QPType.UD,
            self._cq,
            srq=self._srq,
            max_send_wr=self.ring.capacity,
            max_recv_wr=self._recv_depth,
            max_send_sge=1,
            max_recv_sge=1,
            port=self._port,
            pkey_index=index,
            qkey=self._qkey,
        )
        try:
            receives = self._shared or _Receives(self.pd, qp, self._recv_depth)
        except BaseException:
            qp.close()
            raise
        core_of(qp).health.on_failure = functools.partial(self._suspect, qp.number)
        partition = Partition(pkey=pkey, pkey_index=index, qp_number=qp.number)
        return Lane(partition, quiet(qp), receives)

    def _suspect(self, qp_number: int) -> None:
        """In any thread, without the lock."""
        self._ailing.add(qp_number)
        self.signal.notify()

    def _report(self, index: int, error: RdmaError) -> None:
        if isinstance(error, TransitionError) and error.errno == errno.EPERM and self._qkey >> 31:
            error = errno_error(
                VerbsError,
                errno.EPERM,
                f"use Q_Key {self._qkey:#x} on {self.name}",
                "It is a controlled Q_Key, which needs CAP_NET_RAW: run as root, or grant that "
                "capability. Two unprivileged ports can talk with a qkey below 0x80000000.",
            )
        self.failures = {**self.failures, index: error}

    def _remove(self, lane: Lane) -> None:
        """Its sends in flight finish as flushed, in their turn."""
        del self.lanes[lane.partition.pkey_index]
        self._by_qp.pop(lane.partition.qp_number, None)
        lane.qp.close()
        self._index_lanes()
        self._take_finished()
        if lane.receives is self._shared:
            lane.receives.post()
        else:
            lane.receives.pool.close()

    def _index_lanes(self) -> None:
        lanes = self.lanes
        best = table.preferred_indexes({i: lane.partition.pkey for i, lane in lanes.items()})
        self._by_partition = {partition: lanes[index] for partition, index in best.items()}
        self._by_qp = {lane.partition.qp_number: lane for lane in lanes.values()}
        self.signal.notify()
