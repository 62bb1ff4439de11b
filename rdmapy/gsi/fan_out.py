"""The queue pairs of a GSI port, and the completion queue and rings that they share.

It is apart from the public `GsiPort` so that the port's handle can hold it without keeping that
alive. Its methods run under `guard`, except where one says otherwise. An interrupt may end them at
any point: `advance` finishes what was left.
"""

from __future__ import annotations

import dataclasses
import errno
import functools
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import cast

from rdmapy._base.checks import unsigned
from rdmapy._base.core import core_of
from rdmapy._base.host import errno_error
from rdmapy.errors import ClosedError, QueueFull, RdmaError, TransitionError, VerbsError
from rdmapy.gsi import table
from rdmapy.gsi.addresses import Route
from rdmapy.gsi.guard import Guard
from rdmapy.gsi.records import Message, Partition
from rdmapy.gsi.send_order import Entry, SendOrder
from rdmapy.gsi.senders import Senders
from rdmapy.gsi.sorter import Sorter
from rdmapy.mad import Mad
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.device import Device
from rdmapy.verbs.enums import Opcode, QPState, QPType
from rdmapy.verbs.handle import Handle, Rank, handle_of, quiet
from rdmapy.verbs.queue_pair import QueuePair
from rdmapy.verbs.rings import SIGNALED, ReceiveRing, SendRing
from rdmapy.verbs.work import GRH_SIZE, Work
from rdmapy.verbs.work_queue import WorkQueue

_log = logging.getLogger("rdmapy.gsi")

_SEND = Opcode.SEND
_SHORTEST_STREAM = 1024
_DATAGRAM_SIZE = GRH_SIZE + Mad.SIZE


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Lane:
    """One entry of the table in use. Only with no shared receive queue has it its own `memory`."""

    partition: Partition
    qp: QueuePair
    sends: WorkQueue
    receives: ReceiveRing
    memory: Buffer | None


class FanOut:
    """`open` comes next, once there is an owner to close `handle`.

    Attributes:
        on_close: the steps of closing, of which the last comes first. They may be repeated.
    """

    def __init__(
        self, device: Device, port: int, qkey: int, send_depth: int, recv_depth: int
    ) -> None:
        self.name, self.port = f"port {port} of {device.name}", port
        self.handle = Handle("GSI port", self._destroy, None, Rank.WINDOW)
        self.on_close: list[Callable[[], object]] = []
        self.guard = Guard(self.handle)
        self.order = SendOrder(send_depth)
        self.sorter = Sorter(max(recv_depth, _SHORTEST_STREAM))
        self.senders = Senders()
        self.lanes: dict[int, Lane] = {}
        self.failures: dict[int, RdmaError] = {}
        self.breakdown = ""  # why nothing works any more
        self._device, self._qkey, self._recv_depth = device, qkey, recv_depth
        self._entries: Mapping[int, int] = {}
        self._by_partition: dict[int, Lane] = {}
        self._by_qp: dict[int, Lane] = {}
        self._receive_rings: set[ReceiveRing] = set()
        self._retiring: list[Lane] = []
        # Queue pair numbers. Any thread may add to the first, without the guard.
        self._suspects: set[int] = set()
        self._examining: set[int] = set()
        self._resetting: set[int] = set()

    def open(self, length: int) -> None:
        """Without the guard. `length` is that of the table."""
        device, send_depth, limits = self._device, self.order.capacity, self._device.limits
        self.handle.attach((core_of(device).handle,))
        # With a shared receive queue, a partition costs a queue pair and nothing else.
        receives = self._recv_depth * (1 if limits.max_srq_wr else max(length, 1))
        self._cq = quiet(device.create_cq(min(send_depth + receives, limits.max_cq_size)))
        self.on_close.append(self._cq.close)
        self.signal = self.handle.signal = core_of(self._cq)
        self.pd = pd = quiet(device.create_pd())
        self.on_close.append(pd.close)
        # A send ring takes messages of up to a quarter of its size.
        self._sends = SendRing(None, quiet(pd.allocate(max(send_depth, 4) * Mad.SIZE)))
        self._srq = None
        # Waits in C for an arrival, and not for the completions of sends. Needs no guard.
        self.linger: Callable[[float], object] = lambda deadline: None
        if limits.max_srq_wr:
            self._srq = quiet(pd.create_srq(self._cq, max_recv_wr=self._recv_depth))
            self._shared_health = core_of(self._srq).health
            self._shared, _ = self._receive_ring(core_of(self._srq))
            self.linger = self._shared.linger

    def _receive_ring(self, queue: WorkQueue) -> tuple[ReceiveRing, Buffer]:
        memory = quiet(self.pd.allocate(self._recv_depth * _DATAGRAM_SIZE))
        return ReceiveRing(queue, memory, _DATAGRAM_SIZE), memory

    def _destroy(self) -> None:
        for step in reversed(self.on_close):
            step()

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

    def send(
        self, pkey: int | None, pkey_index: int | None, route: Route, packed: bytes, context: object
    ) -> None:
        """Post a datagram whose completion is reported."""
        self.advance()
        self.post(self.lane_for(pkey, pkey_index), route, packed, context, reported=True)

    def post_like(self, pkey: int, pkey_index: int, route: Route, packed: bytes) -> Entry | None:
        self.advance()
        return self.post(self.lane_like(pkey, pkey_index), route, packed)

    def post(
        self,
        lane: Lane,
        route: Route,
        packed: bytes,
        context: object = None,
        *,
        reported: bool = False,
    ) -> Entry | None:
        """Once after each `advance`. An unreported send gets None if it has to wait for room."""
        order = self.order
        if not reported and order.waiting and order.full:
            return None
        self.sorter.forget_oldest()
        entry = Entry(lane.partition, context, reported)
        request = (_SEND, packed, None, SIGNALED, route.options, route.handle, None, lane.sends)
        order.add(entry)
        # Called from C, so that no signal handler runs between the post and its record.
        entry.posted += filter(None, itertools.starmap(self._sends.post, (request,)))
        if not entry.posted:
            raise QueueFull(f"cannot send: the completion queue of {self.name} is full")
        return entry

    def advance(self) -> None:
        """Deal with all that has finished or failed."""
        if self._retiring:
            self._close_retired()
        self._take_finished()
        if breakdown := self.breakdown or (self._srq and self._shared_health.reason):
            handle_of(self._cq).check_open()
            raise VerbsError(f"{self.name} has stopped: {breakdown}", errno=errno.EIO)
        while self._suspects or self._examining:
            self._examining |= self._suspects
            self._suspects.clear()
            for number in self._examining:
                if lane := self._by_qp.get(number):
                    self._recover(lane)
            self._take_finished()
            if self._srq is not None:
                self._shared.refill()
            self._examining.clear()

    def _take_finished(self) -> None:
        self.signal.collect()
        order, waiting = self.order, self.order.waiting
        if waiting and not waiting[-1].posted:
            order.withdraw(waiting[-1])
        while waiting and (status := waiting[0].posted[0].status) is not None:
            order.finish(waiting[0], status)
        for ring in self._receive_rings:
            while (work := ring.oldest) is not None:
                self._take_arrival(work, functools.partial(ring.skip, ring.taken))

    def _take_arrival(self, work: Work, taken: Callable[[], None]) -> None:
        if work.status:
            self._suspects.add(work.qp_number or 0)
            return taken()
        if work.length < _DATAGRAM_SIZE:
            return self.sorter.discard("short", taken)
        if work.context is None:  # the ring posts the same work on the same bytes each time
            view = cast(Buffer, work.buffer).view
            work.context = view[:GRH_SIZE], view[GRH_SIZE:]
        details, (header, payload) = core_of(work).details(work), work.context
        lane = self._by_qp.get(details.qp_number)
        if lane is None or not (source := self.senders.path_to(lane.qp, work, details, header)):
            return self.sorter.discard("stray", taken)
        # A frozen dataclass's own constructor would be a tenth of the cost of a request.
        message = object.__new__(Message)
        fields, partition = message.__dict__, lane.partition
        fields["mad"] = Mad.unpack(payload)
        fields["pkey"], fields["pkey_index"] = partition.pkey, partition.pkey_index
        fields["source"], fields["source_qp"] = source, details.source_qp
        return self.sorter.sort(message, taken)

    def _recover(self, lane: Lane) -> None:
        """Reset the queue pair rather than replace it, because peers know its number."""
        qp, pkey, index = lane.qp, lane.partition.pkey, lane.partition.pkey_index
        try:
            if qp.number in self._resetting or qp.state != QPState.RTS:
                self._resetting.add(qp.number)
                # After a failed send, hardware stops only the send queue. This stops both.
                core_of(qp).fail("the queue pair is being reset")
                qp.modify(state=QPState.RESET)
                qp.modify(state=QPState.INIT, port=self.port, pkey_index=index, qkey=self._qkey)
                qp.modify(state=QPState.RTR)
                qp.modify(state=QPState.RTS, sq_psn=0)
                self.sorter.counts["recoveries"] += 1
                self._resetting.discard(lane.partition.qp_number)
                _log.info("%s: recovered the queue pair of P_Key %#06x", self.name, pkey)
                self._take_finished()
            lane.receives.refill()
        except VerbsError as error:
            self._report(index, error)
            self._retire([lane])
            _log.warning("%s: P_Key %#06x is unusable: %s", self.name, pkey, error)

    def follow(self, entries: Mapping[int, int]) -> None:
        """Make the queue pairs match `entries`. Call it without the guard, in one thread at a time.

        Making a queue pair is slow, so other threads go on sending meanwhile.
        """
        if not self.guard.run(self._drop_outdated, entries):
            self.guard.run(self._add, self._make_missing())
        if self.lanes:
            for index, error in self.failures.items():
                _log.warning("%s: P_Key %#06x is unusable: %s", self.name, entries[index], error)

    def _drop_outdated(self, entries: Mapping[int, int]) -> bool:
        """Returns whether it has added what was missing too."""
        self.advance()
        self._entries, self.failures = entries, {}
        old = [lane for i, lane in self.lanes.items() if entries.get(i) != lane.partition.pkey]
        self._retire(old)
        # A partition that only moves, or changes membership, must not seem gone meanwhile.
        kept = {pkey & table.PARTITION_BITS for pkey in entries.values()}
        if moved := any(lane.partition.pkey & table.PARTITION_BITS in kept for lane in old):
            self._add(self._make_missing())
        return moved

    def _make_missing(self) -> dict[int, Lane]:
        made = {}
        for index in sorted(self._entries.keys() - self.lanes.keys()):
            try:
                made[index] = self._make_lane(index, self._entries[index])
            except ClosedError:
                raise
            except RdmaError as error:
                self._report(index, error)
        return made

    def _make_lane(self, index: int, pkey: int) -> Lane:
        qp = self.pd.create_qp(
            QPType.UD,
            self._cq,
            srq=self._srq,
            max_send_wr=self.order.capacity,
            max_recv_wr=self._recv_depth,
            max_send_sge=1,
            max_recv_sge=1,
            port=self.port,
            pkey_index=index,
            qkey=self._qkey,
        )
        try:
            core = core_of(quiet(qp))
            core.health.on_failure = functools.partial(self._suspect, qp.number)
            receives, memory = (self._shared, None) if self._srq else self._receive_ring(core.recv)
        except BaseException:
            qp.close()
            raise
        partition = Partition(pkey=pkey, pkey_index=index, qp_number=qp.number)
        return Lane(partition, qp, core.send, receives, memory)

    def _suspect(self, qp_number: int) -> None:
        """In any thread, without the guard."""
        self._suspects.add(qp_number)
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

    def _add(self, made: dict[int, Lane]) -> None:
        self._install(self.lanes | made, [])

    def _retire(self, old: list[Lane]) -> None:
        self._install({i: lane for i, lane in self.lanes.items() if lane not in old}, old)
        self._close_retired()

    def _close_retired(self) -> None:
        """Their sends in flight finish as flushed, in their turn."""
        for lane in self._retiring:
            lane.qp.close()
            if lane.memory is not None:
                lane.memory.close()
        self._retiring.clear()

    def _install(self, lanes: dict[int, Lane], retired: list[Lane]) -> None:
        best = table.preferred_indexes({i: lane.partition.pkey for i, lane in lanes.items()})
        by_partition = {partition: lanes[index] for partition, index in best.items()}
        by_qp = {lane.partition.qp_number: lane for lane in lanes.values()}
        rings = {self._shared} if self._srq else {lane.receives for lane in lanes.values()}
        # With no call among them, these cannot be parted by an interrupt.
        self.lanes, self._by_partition, self._by_qp = lanes, by_partition, by_qp
        self._receive_rings = rings
        self._retiring += retired
        self.signal.notify()
