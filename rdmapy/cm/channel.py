"""Where the connection manager's events arrive."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import threading
import time
import weakref
from collections.abc import Iterator

from rdmapy._base import service
from rdmapy._base.core import core_of
from rdmapy._base.waiting import Exchange, Signal, blocking, deadline_after
from rdmapy._native import check, error_number, ffi, lib
from rdmapy.cm.addresses import create_event_channel
from rdmapy.cm.events import CMEvent
from rdmapy.cm.identifier import CMId
from rdmapy.cm.path_options import PathOptions
from rdmapy.errors import ClosedError, TimedOut
from rdmapy.verbs.handle import Handle, Resource, handle_of, quiet


class EventReader(Signal):
    """The inside of a channel. An event stays here from C's reading it until it is handed over."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: weakref.WeakValueDictionary[int, CMId] = weakref.WeakValueDictionary()
        self.next: CMEvent | None = None
        self._fd = -1
        self._copy = ffi.new("struct rp_cm_event *")
        self._requested: CMId | None = None  # the new id of the request in `_copy`
        # A request's id must be known before the next event is read, which may be about it.
        self._reading = threading.RLock()
        self.handle = Handle("CM channel", self._destroy, signal=self)

    def open(self) -> None:
        self._fd = create_event_channel(self.handle).fd
        os.set_blocking(self._fd, False)

    def _destroy(self) -> None:
        service.unwatch(self._fd)
        self._reject_request()
        self.next = self._requested = None

    def _reject_request(self) -> None:
        if native := lib.rp_take_cm_id(self._copy):
            lib.rdma_destroy_id(native)

    def sleep(self, seen: int, seconds: float, /) -> None:
        with self.handle:
            self._sleep_on(self._fd, seen, seconds)

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        with self.handle:
            yield self._fd

    def read(self, channel: CMChannel) -> None:
        """Put an event in `next`, if there is one."""
        copy = self._copy
        with self.handle as native, self._reading:
            while True:
                if self.next is not None:
                    return
                if not copy.is_new and (result := lib.rp_get_cm_event(native, copy)):
                    if error_number(result) not in (errno.EAGAIN, errno.EINTR):
                        check(result, "read a CM event")
                    return
                self._interpret(channel)

    def _interpret(self, channel: CMChannel) -> None:
        """If this is interrupted, the next `read` goes through it again."""
        copy, event = self._copy, None
        listener = self.ids.get(copy.listener_token)
        if copy.listener_token and (listener is None or listener.closed):
            self._reject_request()
        elif listener is not None:
            if self._requested is None:
                self._requested = CMId(channel, core_of(listener).datagram)
            self.ids[copy.token] = cm_id = self._requested
            handle_of(cm_id).try_create(lib.rp_take_cm_id, (copy,), lib.rdma_destroy_id)
            event = core_of(cm_id).take_event(cm_id, copy, listener)
        elif (known := self.ids.get(copy.token)) is not None:
            with contextlib.suppress(ClosedError):
                event = core_of(known).take_event(known, copy, None)
        self.next, self._requested, copy.is_new = event, None, False


class CMChannel(Resource):
    """The connection manager step by step: each call on an id ends in an event here.

    Nothing happens in the background. For whole connections, use `connect` and `listen`.
    """

    def __init__(self) -> None:
        self._core = EventReader()
        self._handle = self._core.handle
        try:
            self._core.open()
        except BaseException:
            self.close()
            raise

    def fileno(self) -> int:
        """A descriptor that is readable while an event waits, for `select` and the like."""
        with self._handle as channel:
            return int(channel.fd)

    def create_id(
        self,
        *,
        datagram: bool = False,
        traffic_class: int | None = None,
        ack_timeout: int | None = None,
    ) -> CMId:
        """An id for a reliable connection, or for datagram look-ups and multicast.

        `traffic_class` and `ack_timeout` are as for `connect`. The ids that requests bring to a
        listening id inherit them.
        """
        options = PathOptions(traffic_class, ack_timeout)
        if datagram and ack_timeout is not None:
            raise ValueError("datagrams are not acknowledged, so leave out ack_timeout")
        token, space = lib.rp_new_token(), lib.RDMA_PS_UDP if datagram else lib.RDMA_PS_TCP
        self._core.ids[token] = cm_id = CMId(self, datagram)
        handle_of(cm_id).create(
            "create a CM id", lib.rp_create_cm_id, self._handle.pointer, token, space,
            destructor=lib.rdma_destroy_id,
        )  # fmt: skip
        core_of(cm_id).choose(options)
        return cm_id

    @blocking
    def get_event(self, *, timeout: float | None = None) -> Exchange[CMEvent]:
        """The next event. One that reports a failure is returned too, with its `error`.

        Raises:
            TimedOut: there was none.
        """
        reader, deadline = self._core, deadline_after(timeout)
        while True:
            reader.read(self)
            if (event := reader.next) is not None:
                reader.next = None
                return event
            if time.monotonic() >= deadline:
                raise TimedOut("no CM event came in time")
            yield reader, deadline


_served: CMChannel | None = None


def served_channel() -> CMChannel:
    """The channel of the library's own ids. The service thread hands each its events."""
    global _served
    if _served is None or _served.closed:
        channel = quiet(CMChannel())
        service.watch(channel.fileno(), functools.partial(_dispatch, weakref.ref(channel)))
        if _served is None or _served.closed:  # unless another thread was quicker
            _served = channel
    return _served


def _dispatch(reference: weakref.ref[CMChannel]) -> None:
    if (channel := reference()) is None:
        return
    reader = core_of(channel)
    with contextlib.suppress(ClosedError):
        reader.read(channel)
        while event := reader.next:
            reader.next = None
            if handler := core_of(event.listener or event.id).on_event:
                handler(event)
            reader.read(channel)
