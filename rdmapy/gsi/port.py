"""One management port over the queue pairs of all its partitions."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence

from rdmapy._base.checks import instance, integer, unsigned
from rdmapy._base.core import core_of
from rdmapy._base.waiting import Exchange, deadline_after, run
from rdmapy.errors import ClosedError, CompletionError, RdmaError, RdmaUnavailable, TimedOut
from rdmapy.gsi.addresses import Address, AddressBook, describe
from rdmapy.gsi.fan_out import FanOut
from rdmapy.gsi.records import GSI_QKEY, GSI_QP, GsiStats, Message, Partition, SendCompletion
from rdmapy.gsi.ring import Entry
from rdmapy.gsi.table import FULL_MEMBER, valid_entries
from rdmapy.mad import Mad
from rdmapy.verbs.address_handle import Destination
from rdmapy.verbs.device import Device
from rdmapy.verbs.enums import DeviceEventType, PortState
from rdmapy.verbs.events import DeviceEvent
from rdmapy.verbs.handle import Handle, Rank, Resource
from rdmapy.verbs.path import Path

_log = logging.getLogger("rdmapy.gsi")

DEFAULT_TIMEOUT = 5.0
DEFAULT_RETRIES = 7
DEFAULT_SEND_DEPTH, DEFAULT_RECV_DEPTH = 128, 256
_RETRY_SECONDS_WITHOUT_TIMEOUT = 1.0

# A new subnet manager may change the table, and the port's LID, with no other event.
_NEW_MANAGEMENT = (
    DeviceEventType.PORT_ACTIVE,
    DeviceEventType.SM_CHANGE,
    DeviceEventType.CLIENT_REREGISTER,
)
_MOVES_ADDRESSES = (*_NEW_MANAGEMENT, DeviceEventType.LID_CHANGE, DeviceEventType.GID_CHANGE)
_CHANGES_THE_TABLE = (*_NEW_MANAGEMENT, DeviceEventType.PKEY_CHANGE)


class GsiPort(Resource):
    """Sends and receives management datagrams, on one UD queue pair for each P_Key of a port.

    Any number of threads may use it at once.

    Args:
        port: by default the first active one.
        qkey: what datagrams carry, both ways. The default, the GSI Q_Key, needs CAP_NET_RAW.
        pkey_table: for tests, returns the P_Keys by index in place of the port's own table.
        send_depth: the places in the send ring.
        recv_depth: the datagrams that can arrive while no call of this port is running.

    Raises:
        VerbsError: no queue pair at all could be made. See `failures` for when only some fail.
    """

    def __init__(
        self,
        device: Device,
        port: int | None = None,
        *,
        qkey: int = GSI_QKEY,
        pkey_table: Callable[[], Sequence[int]] | None = None,
        send_depth: int = DEFAULT_SEND_DEPTH,
        recv_depth: int = DEFAULT_RECV_DEPTH,
    ) -> None:
        limits, limit = instance("device", device, Device).limits, f"the limit of {device.name}"
        if core_of(device).context.is_iwarp:
            raise RdmaUnavailable(f"{device.name} is iWARP, which has no management datagrams")
        if pkey_table is not None and not callable(pkey_table):
            raise TypeError("pkey_table must be a function that returns the table")
        port, qkey = core_of(device).choose_port(port), unsigned("qkey", qkey, 32)
        send_depth = integer("send_depth", send_depth, 1, limits.max_qp_wr, limit=limit)
        deepest = limits.max_srq_wr or limits.max_qp_wr
        recv_depth = integer("recv_depth", recv_depth, 1, deepest, limit=limit)
        self._device, self._port = device, port
        self._read_table = pkey_table or (lambda: device.port(port).pkeys)
        self._refreshing = threading.RLock()
        self._refresh_is_due = False
        table = self._read_table()
        entries = valid_entries(table)
        self._queues = queues = FanOut(device, port, qkey, send_depth, recv_depth, len(table))
        self._addresses = addresses = AddressBook(queues.pd, port, qkey)
        listeners = core_of(device).inbox.listeners

        def destroy() -> None:
            listeners.pop(queues, None)
            queues.close()
            addresses.close()

        self._handle = Handle(
            "GSI port", destroy, (core_of(device).handle,), Rank.WINDOW, queues.signal
        )
        try:
            with self._refreshing, self._handle:
                listeners[queues] = functools.partial(_deliver, weakref.ref(self))
                queues.follow(entries)
            if queues.failures and not queues.lanes:
                raise next(iter(queues.failures.values()))
        except BaseException:
            self.close()
            raise

    @property
    def partitions(self) -> tuple[Partition, ...]:
        """The entries of the table that have a queue pair, by rising index."""
        with self._handle, self._queues.lock:
            return tuple(lane.partition for _, lane in sorted(self._queues.lanes.items()))

    @property
    def pkeys(self) -> tuple[int, ...]:
        """The P_Keys that have a queue pair, by rising index."""
        return tuple(partition.pkey for partition in self.partitions)

    @property
    def failures(self) -> dict[int, RdmaError]:
        """By index, why a valid entry has no queue pair. `refresh` tries those again."""
        self._handle.check_open()
        return dict(self._queues.failures)

    @property
    def stats(self) -> GsiStats:
        """What has been sent, received and discarded. It can be read after closing too."""
        with contextlib.suppress(RdmaError), self._handle, self._queues.lock:
            self._queues.advance()
        return GsiStats(**self._queues.sorter.counts)

    def refresh(self) -> None:
        """Read the table again, add queue pairs for new entries, and retire those of old ones.

        This also runs by itself when the port reports a change of its P_Keys.
        """
        with self._handle, self._refreshing:
            self._refresh_is_due = False
            self._queues.follow(valid_entries(self._read_table()))

    def request(
        self,
        to: Address,
        mad: Mad,
        *,
        pkey: int | None = None,
        pkey_index: int | None = None,
        qp_number: int = GSI_QP,
        retries: int = DEFAULT_RETRIES,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Message:
        """Send `mad`, and return the response. Look at its `mad.status`.

        A `transaction_id` of 0 is replaced by a fresh one. The other arguments are as in `send`.

        Args:
            retries: how often to send it again, spread evenly over `timeout`.
            timeout: for all of it, from resolving the address to the response.

        Raises:
            UnknownPKey: the port has no such partition, or has lost it meanwhile.
            TimedOut: no response came.
        """
        deadline = deadline_after(timeout)
        return run(self._request(to, mad, pkey, pkey_index, qp_number, retries, deadline))

    def send(
        self,
        to: Address,
        mad: Mad,
        *,
        pkey: int | None = None,
        pkey_index: int | None = None,
        qp_number: int = GSI_QP,
        context: object = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        """Post `mad` once, as it is. Its completion must be read: see `poll_sends`.

        With neither `pkey` nor `pkey_index` it goes on the default partition, or else the first.

        Args:
            to: a host name or IP address, a GID, a LID, or a `Path` with a service level.
            pkey: the partition, by its low 15 bits. Full membership is preferred.
            pkey_index: the very entry of the table, instead of `pkey`.
            qp_number: the queue pair at the far end. 1 is its kernel's.
            context: anything; it comes back in the completion.
            timeout: for resolving an address that is new to this port.

        Raises:
            UnknownPKey: the port has no such partition.
            QueueFull: the send ring is full.
        """
        run(self._send(to, mad, pkey, pkey_index, qp_number, context, deadline_after(timeout)))

    def poll_sends(self) -> list[SendCompletion]:
        """The completions of `send`, in the order of posting over all partitions. Never blocks."""
        with self._handle, self._queues.lock:
            self._queues.advance()
            return self._queues.ring.take()

    def wait_sends(self, *, timeout: float | None = None) -> list[SendCompletion]:
        """Like `poll_sends`, but waits until there is one.

        Raises:
            TimedOut: no send completed.
        """
        return run(self._wait_sends(deadline_after(timeout)))

    def receive(self, *, timeout: float | None = None) -> Message:
        """The next message from any partition: a peer's request, or a response to a `send`.

        Raises:
            TimedOut: none came.
        """
        return run(self._receive(deadline_after(timeout)))

    def reply(self, request: Message, mad: Mad, *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Send `mad` back the way that `request` came, with its transaction id.

        It returns once the datagram has left, and has no completion to read.

        Raises:
            UnknownPKey: the port has lost the request's partition.
            CompletionError: the datagram did not leave.
        """
        run(self._reply(request, mad, deadline_after(timeout)))

    def _choose(self, pkey: int | None, pkey_index: int | None) -> Partition:
        with self._handle, self._queues.lock:
            return self._queues.lane_for(pkey, pkey_index).partition

    def _destination(self, to: Address, qp_number: int, deadline: float) -> Exchange[Destination]:
        self._handle.check_open()
        return self._addresses.known(to, qp_number) or (
            yield from self._addresses.resolve(to, qp_number, self._ask, deadline)
        )

    def _ask(self, to: Path, mad: Mad, deadline: float) -> Exchange[Message]:
        return self._request(to, mad, None, None, GSI_QP, DEFAULT_RETRIES, deadline)

    def _send(
        self,
        to: Address,
        mad: Mad,
        pkey: int | None,
        pkey_index: int | None,
        qp_number: int,
        context: object,
        deadline: float,
    ) -> Exchange[None]:
        queues, packed = self._queues, instance("mad", mad, Mad).pack()
        destination = yield from self._destination(to, qp_number, deadline)
        with self._handle, queues.lock:
            queues.advance()
            queues.post(
                queues.lane_for(pkey, pkey_index), destination, packed, context, reported=True
            )
            if not mad.is_response:
                queues.sorter.expect(mad.transaction_id)

    def _send_when_free(
        self, pkey: int, pkey_index: int, destination: Destination, packed: bytes, deadline: float
    ) -> Exchange[Entry]:
        """Waits for room in the ring, unless only the caller can make some."""
        queues = self._queues
        while True:
            with self._handle, queues.lock:
                queues.advance()
                lane = queues.lane_like(pkey, pkey_index)
                if not (queues.ring.full and queues.ring.waiting):
                    return queues.post(lane, destination, packed, reported=False)
            if time.monotonic() >= deadline:
                raise TimedOut(f"the send ring of {queues.name} stayed full; raise send_depth")
            yield queues.signal, deadline

    def _request(
        self,
        to: Address,
        mad: Mad,
        pkey: int | None,
        pkey_index: int | None,
        qp_number: int,
        retries: int,
        deadline: float,
    ) -> Exchange[Message]:
        instance("mad", mad, Mad).pack()  # checks its fields
        if mad.is_response:
            raise ValueError(f"method {mad.method:#x} is a response, which nothing would answer")
        queues, tries = self._queues, 1 + unsigned("retries", retries, 16)
        chosen = self._choose(pkey, pkey_index)
        entry, counts = (chosen.pkey, chosen.pkey_index), queues.sorter.counts
        destination = yield from self._destination(to, qp_number, deadline)
        with self._handle, queues.lock:
            transaction = queues.sorter.begin(mad, chosen.pkey)
        try:
            packed = dataclasses.replace(mad, transaction_id=transaction.id).pack()
            sent, due = 0, 0.0
            while True:
                with self._handle, queues.lock:
                    queues.advance()
                    if transaction.response is not None:
                        return transaction.response
                    queues.lane_like(*entry)  # raises if the partition has gone
                    now = time.monotonic()
                    if sent and now >= deadline:
                        counts["timeouts"] += 1
                        break
                    counts["retries"] += bool(sent and now >= due)
                if now < due:
                    yield queues.signal, due
                    continue
                yield from self._send_when_free(*entry, destination, packed, deadline)
                due = _next_try(tries - sent, deadline)
                sent += 1
        finally:
            queues.sorter.end(transaction)
        self._addresses.forget(to, qp_number)  # the peer's LID or MAC address may have changed
        raise TimedOut(
            f"{describe(to)} did not respond in time on P_Key {chosen.pkey:#06x}, to "
            f"{sent} {'try' if sent == 1 else 'tries'}. {self._explain_silence(chosen)}"
        )

    def _explain_silence(self, partition: Partition) -> str:
        if (state := self._device.port(self._port).state) != PortState.ACTIVE:
            return f"The state of {self._queues.name} is {state.name}."
        if not partition.pkey & FULL_MEMBER:
            return "This port is a limited member, so it reaches only full members."
        return "It may be down, or not be a member of that partition."

    def _wait_sends(self, deadline: float) -> Exchange[list[SendCompletion]]:
        while not (completions := self.poll_sends()):
            if time.monotonic() >= deadline:
                count = len(self._queues.ring.waiting)
                raise TimedOut(f"no send completed in time, with {count} in flight")
            yield self._queues.signal, deadline
        return completions

    def _receive(self, deadline: float) -> Exchange[Message]:
        queues = self._queues
        while True:
            with self._handle, queues.lock:
                queues.advance()
                if queues.sorter.stream:
                    return queues.sorter.stream.popleft()
            if time.monotonic() >= deadline:
                raise TimedOut(f"no management datagram reached {queues.name} in time")
            yield queues.signal, deadline

    def _reply(self, request: Message, mad: Mad, deadline: float) -> Exchange[None]:
        queues, asked = self._queues, instance("request", request, Message).mad
        answer = dataclasses.replace(instance("mad", mad, Mad), transaction_id=asked.transaction_id)
        destination = yield from self._destination(request.source, request.source_qp, deadline)
        entry = yield from self._send_when_free(
            request.pkey, request.pkey_index, destination, answer.pack(), deadline
        )
        while True:
            with self._handle, queues.lock:
                queues.advance()
                if entry.completed:
                    break
            if time.monotonic() >= deadline:
                raise TimedOut(f"the reply to {request.source} has not left in time")
            yield queues.signal, deadline
        if status := entry.status:
            message = f"the reply to {request.source} failed: status {status} ({status.text})"
            raise CompletionError(message, status=status)

    def _on_event(self, event: DeviceEvent) -> None:
        """On the service thread."""
        if event.type == DeviceEventType.DEVICE_FATAL:
            self._queues.breakdown = "the device failed or was removed"
            self._queues.signal.notify()
        ours = event.port == self._port
        if ours and event.type in _MOVES_ADDRESSES:
            self._addresses.forget_all()
        changed = ours and event.type in _CHANGES_THE_TABLE
        if (changed or event.type == DeviceEventType.QP_FATAL) and not self._refresh_is_due:
            # Making queue pairs is too slow for the service thread, and the table may be a user's.
            self._refresh_is_due = True
            threading.Thread(target=self._refresh_alone, name="rdmapy-gsi", daemon=True).start()

    def _refresh_alone(self) -> None:
        try:
            self.refresh()
        except ClosedError:
            pass
        except Exception:
            _log.exception("cannot follow a change of the P_Keys of %s", self._queues.name)


def _deliver(reference: weakref.ref[GsiPort], event: DeviceEvent) -> None:
    if port := reference():
        port._on_event(event)


def _next_try(shares: int, deadline: float) -> float:
    """When the try that has just been sent has had its share of the time that is left."""
    if shares == 1:
        return deadline
    now = time.monotonic()
    if deadline == math.inf:
        return now + _RETRY_SECONDS_WITHOUT_TIMEOUT
    return now + (deadline - now) / shares
