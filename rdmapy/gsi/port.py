"""One management port over the queue pairs of all its partitions."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from rdmapy._base.checks import instance, integer, unsigned
from rdmapy._base.core import core_of
from rdmapy._base.waiting import Exchange, blocking, blocking_form_of, deadline_after
from rdmapy.errors import ClosedError, RdmaError, RdmaUnavailable, TimedOut
from rdmapy.gsi.addresses import Address, AddressBook
from rdmapy.gsi.fan_out import FanOut
from rdmapy.gsi.guard import Guard, Reentered
from rdmapy.gsi.port_core import DEFAULT_RETRIES, PortCore, Request
from rdmapy.gsi.records import GSI_QKEY, GSI_QP, GsiStats, Message, Partition, SendCompletion
from rdmapy.gsi.table import valid_entries
from rdmapy.mad import Mad
from rdmapy.verbs.device import Device
from rdmapy.verbs.enums import DeviceEventType
from rdmapy.verbs.events import DeviceEvent
from rdmapy.verbs.handle import Resource, insist

_log = logging.getLogger("rdmapy.gsi")

DEFAULT_TIMEOUT = 5.0
DEFAULT_SEND_DEPTH, DEFAULT_RECV_DEPTH = 128, 256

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
        traffic_class: the TOS byte of what it sends, unless the `Path` has one, as a reply's may.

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
        traffic_class: int = 0,
    ) -> None:
        limits, limit = instance("device", device, Device).limits, f"the limit of {device.name}"
        if not (fabric := core_of(device).fabric(port)).has_datagrams:
            raise RdmaUnavailable(
                f"{device.name} is {fabric.name}, which has no management datagrams"
            )
        if pkey_table is not None and not callable(pkey_table):
            raise TypeError("pkey_table must be a function that returns the table")
        port, qkey = core_of(device).choose_port(port), unsigned("qkey", qkey, 32)
        send_depth = integer("send_depth", send_depth, 1, limits.max_qp_wr, limit=limit)
        deepest = limits.max_srq_wr or limits.max_qp_wr
        recv_depth = integer("recv_depth", recv_depth, 1, deepest, limit=limit)
        self._device, self._port = device, port
        self._traffic_class = unsigned("traffic_class", traffic_class, 8)
        self._read_table = pkey_table or (lambda: device.port(port).pkeys)
        self._refresh_is_due = False
        table = self._read_table()
        entries = valid_entries(table)
        queues = FanOut(device, port, qkey, send_depth, recv_depth)
        self._refreshing = Guard(queues.handle)
        self._queues, self._handle = queues, queues.handle
        try:
            with self._handle:
                self._refreshing.run(self._open, len(table), entries, qkey)
        except BaseException:
            self._handle.close()
            raise

    def _open(self, length: int, entries: dict[int, int], qkey: int) -> None:
        queues, listeners = self._queues, core_of(self._device).inbox.listeners
        queues.open(length)
        self._addresses = AddressBook(queues.pd, self._port, qkey, self._traffic_class)
        self._core = PortCore(queues, self._addresses)
        queues.on_close.insert(0, self._addresses.close)
        queues.on_close.append(functools.partial(listeners.pop, queues, None))
        listeners[queues] = functools.partial(_deliver, weakref.WeakMethod(self._on_event))
        queues.follow(entries)
        if queues.failures and not queues.lanes:
            raise next(iter(queues.failures.values()))

    @property
    def partitions(self) -> tuple[Partition, ...]:
        """The entries of the table that have a queue pair, by rising index."""
        with self._handle, self._queues.guard.lock:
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
        queues, sorter = self._queues, self._queues.sorter
        with contextlib.suppress(RdmaError, Reentered):
            queues.guard.run(queues.advance)
        return GsiStats(sent=queues.order.added, received=sorter.received, **sorter.counts)

    def refresh(self) -> None:
        """Read the table again, add queue pairs for new entries, and retire those of old ones.

        This also runs by itself when the port reports a change of its P_Keys.
        """
        # A nested call is refused here, before it can wait for a thread that waits for the guard.
        self._queues.guard.run(lambda: None)
        with self._handle:
            self._refreshing.run(self._refresh)

    def _refresh(self) -> None:
        self._refresh_is_due = False
        # Stopping half way would leave a partition that has moved with no queue pair.
        insist(self._queues.follow, valid_entries(self._read_table()))

    def _request(
        self, to: Address, mad: Mad, *, deadline: float, **options: Any
    ) -> Exchange[Message]:
        return self._core.request(Request(to, mad, **options), deadline)

    @blocking_form_of(_request)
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
        request = Request(to, mad, pkey, pkey_index, qp_number, retries)
        return self._core.request_blocking(request, deadline)

    @blocking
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
    ) -> Exchange[None]:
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
        queues, deadline = self._queues, deadline_after(timeout)
        packed = (mad if type(mad) is Mad else instance("mad", mad, Mad)).pack()
        queues.handle.check_open()
        route = self._addresses.known(to, qp_number) or (
            yield from self._core.route(to, qp_number, deadline)
        )
        if not mad.is_response:
            queues.guard.run(queues.sorter.expect, mad.transaction_id)
        queues.guard.run(queues.send, pkey, pkey_index, route, packed, context)

    def poll_sends(self) -> list[SendCompletion]:
        """The completions of `send`, in the order of posting over all partitions. Never blocks."""
        queues, order, empty = self._queues, self._queues.order, list[SendCompletion]()
        queues.guard.run(queues.advance)
        # No call from here on, so neither a thread nor a signal comes between.
        completions, order.unread = order.unread, empty
        return completions

    @blocking
    def wait_sends(self, *, timeout: float | None = None) -> Exchange[list[SendCompletion]]:
        """Like `poll_sends`, but waits until there is one.

        Raises:
            TimedOut: no send completed.
        """
        queues, order, empty = self._queues, self._queues.order, list[SendCompletion]()
        deadline = deadline_after(timeout)
        while True:
            queues.guard.run(queues.advance)
            if order.unread:  # no call from here on, as in `poll_sends`
                completions, order.unread = order.unread, empty
                return completions
            if time.monotonic() >= deadline:
                raise TimedOut(f"no send completed in time, with {len(order.waiting)} in flight")
            yield queues.signal, deadline

    @blocking
    def receive(self, *, timeout: float | None = None) -> Exchange[Message]:
        """The next message from any partition: a peer's request, or a response to a `send`.

        Raises:
            TimedOut: none came.
        """
        queues, stream, deadline = self._queues, self._queues.sorter.stream, deadline_after(timeout)
        while True:
            queues.guard.run(queues.advance)
            if stream:  # no call from here on, as in `poll_sends`
                message = stream[0]
                del stream[0]
                return message
            if time.monotonic() >= deadline:
                raise TimedOut(f"no management datagram reached {queues.name} in time")
            yield queues.signal, deadline

    @blocking
    def reply(
        self, request: Message, mad: Mad, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Exchange[None]:
        """Send `mad` back the way that `request` came, with its transaction id.

        It returns once the datagram has left, and has no completion to read.

        Raises:
            UnknownPKey: the port has lost the request's partition.
            CompletionError: the datagram did not leave.
        """
        deadline, asked = deadline_after(timeout), instance("request", request, Message).mad
        answer = dataclasses.replace(instance("mad", mad, Mad), transaction_id=asked.transaction_id)
        return self._core.reply(request, answer.pack(), deadline)

    def _on_event(self, event: DeviceEvent) -> None:
        """On the service thread."""
        if event.type == DeviceEventType.DEVICE_FATAL:
            self._queues.breakdown = "the device failed or was removed"
            self._queues.signal.notify()
        ours = event.port == self._port
        if ours and event.type in _MOVES_ADDRESSES:
            self._addresses.forget_all()
            self._queues.senders.forget_all()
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


def _deliver(method: weakref.WeakMethod[Callable[[DeviceEvent], None]], event: DeviceEvent) -> None:
    if on_event := method():
        on_event(event)
