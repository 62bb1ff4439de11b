"""Where the connection manager's events arrive."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import time
import weakref
from collections.abc import Iterator

from rdmapy._base import service
from rdmapy._base.waiting import Exchange, Signal, deadline_after, run, sleep_on
from rdmapy._native import check, error_number, ffi, lib
from rdmapy.cm.addresses import create_event_channel
from rdmapy.cm.events import CMEvent
from rdmapy.cm.identifier import CMId
from rdmapy.errors import ClosedError, TimedOut
from rdmapy.verbs.handle import Handle, Resource


class _Readable(Signal):
    handle: Handle

    def sleep(self, wake_fd: int, milliseconds: int) -> None:
        with self.handle as channel:
            sleep_on(wake_fd, channel.fd, milliseconds)

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        with self.handle as channel:
            yield channel.fd


class CMChannel(Resource):
    """The connection manager step by step: each call on an id ends in an event here.

    Nothing happens in the background. For whole connections, use `connect` and `listen`.
    """

    def __init__(self) -> None:
        channel = create_event_channel()
        fd = channel.fd
        os.set_blocking(fd, False)

        def destroy() -> None:
            service.unwatch(fd)
            lib.rdma_destroy_event_channel(channel)

        self._ids: weakref.WeakValueDictionary[int, CMId] = weakref.WeakValueDictionary()
        # A request's id must be known before the next event is read, which may be about it.
        self._reading = threading.RLock()
        self._readable = _Readable()
        self._handle = Handle("CM channel", channel, destroy, signal=self._readable)
        self._readable.handle = self._handle

    def fileno(self) -> int:
        """A descriptor that is readable while an event waits, for `select` and the like."""
        with self._handle as channel:
            return int(channel.fd)

    def create_id(self, *, datagram: bool = False) -> CMId:
        """An id for a reliable connection, or for datagram look-ups and multicast."""
        made, token = ffi.new("struct rdma_cm_id **"), lib.rp_new_token()
        space = lib.RDMA_PS_UDP if datagram else lib.RDMA_PS_TCP
        with self._handle as channel:
            result = lib.rdma_create_id(channel, made, ffi.cast("void *", token), space)
            check(result, "create a CM id")
            self._ids[token] = cm_id = CMId(self, made[0], datagram)
        return cm_id

    def get_event(self, *, timeout: float | None = None) -> CMEvent:
        """The next event. One that reports a failure is returned too, with its `error`.

        Raises:
            TimedOut: there was none.
        """
        return run(self._get_event(deadline_after(timeout)))

    def _get_event(self, deadline: float) -> Exchange[CMEvent]:
        while (event := self._read()) is None:
            if time.monotonic() >= deadline:
                raise TimedOut("no CM event came in time")
            yield self._readable, deadline
        return event

    def _read(self) -> CMEvent | None:
        copy = ffi.new("struct rp_cm_event *")
        with self._handle as channel, self._reading:
            while not (result := lib.rp_get_cm_event(channel, copy)):
                listener = self._ids.get(copy.listener_token)
                if copy.id and (listener is None or listener.closed):
                    lib.rdma_destroy_id(copy.id)  # which rejects the request
                elif copy.id and listener is not None:
                    self._ids[copy.token] = cm_id = CMId(self, copy.id, listener._datagram)
                    return cm_id._take_event(copy, listener)
                elif (known := self._ids.get(copy.token)) is not None and not known.closed:
                    return known._take_event(copy, None)
        if error_number(result) not in (errno.EAGAIN, errno.EINTR):
            check(result, "read a CM event")
        return None


_served: CMChannel | None = None


def served_channel() -> CMChannel:
    """The channel of the library's own ids. The service thread hands each its events."""
    global _served
    if _served is None or _served.closed:
        channel = CMChannel()
        channel._closes_quietly = True
        if _served is not None and not _served.closed:  # another thread was quicker
            return _served
        _served = channel
        service.watch(channel.fileno(), lambda: _dispatch(channel))
    return _served


def _dispatch(channel: CMChannel) -> None:
    with contextlib.suppress(ClosedError):
        while event := channel._read():
            if handler := (event.listener or event.id)._on_event:
                handler(event)
