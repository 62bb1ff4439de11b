"""The half of a queue pair that posts work."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rdmapy._base.checks import instance
from rdmapy._base.core import core_of
from rdmapy.verbs import requests
from rdmapy.verbs.address_handle import Destination
from rdmapy.verbs.batch import Batch
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import Access, Opcode, SendFlags
from rdmapy.verbs.handle import Resource
from rdmapy.verbs.remote import RemoteBuffer
from rdmapy.verbs.requests import Encoded, Local, Read, Send, Write
from rdmapy.verbs.window import MemoryWindow
from rdmapy.verbs.work import Work
from rdmapy.verbs.work_queue import ALWAYS, IF_FAILED, WorkQueue

if TYPE_CHECKING:
    from rdmapy.verbs.qp_core import QPCore

# The usual request has no options, so C makes all of its checks.
_NO_FLAGS, _UNSIGNALED = SendFlags.NONE, int(SendFlags.UNSIGNALED)
_SEND, _WRITE, _READ, _RECEIVE = Opcode.SEND, Opcode.WRITE, Opcode.READ, Opcode.RECEIVE


class Receiving(Resource):
    """What a queue pair and a shared receive queue have in common."""

    _recv: WorkQueue

    def post_recv(self, local: Local, *, context: object = None) -> Work:
        """Offer a buffer, or a list of them to scatter over, for the next message.

        For a datagram it needs 40 more bytes at the front, which the routing header takes.

        Raises:
            QueueFull: the queue or its completion queue has no room.
        """
        return self._recv.post(_RECEIVE, local, None, None, None, ALWAYS, context)


class Posting(Receiving):
    """Every post checks its buffers and the room in the queues, and returns at once."""

    _core: QPCore
    _send: WorkQueue

    def post_send(
        self,
        local: Local,
        *,
        to: Destination | None = None,
        immediate: int | None = None,
        invalidate: int | None = None,
        flags: SendFlags = _NO_FLAGS,
        context: object = None,
    ) -> Work:
        """Send a buffer, or a list of them gathered into one message.

        Args:
            to: where a UD queue pair sends it.
            immediate: 32 bits that the receiver gets beside the data.
            invalidate: the rkey of a window at the peer, which this message revokes.
            context: anything; it comes back as `Work.context`.

        Raises:
            QueueFull: the queue or its completion queue has no room.
        """
        if flags is _NO_FLAGS and to is None and immediate is None and invalidate is None:
            return self._send.post(_SEND, local, None, None, None, ALWAYS, context)
        domain = self._core.domain.handle
        encoded = requests.encode_send(domain, local, to, immediate, invalidate, flags)
        return self._post(encoded, flags, context)

    def post_write(
        self,
        local: Local,
        remote: RemoteBuffer,
        *,
        immediate: int | None = None,
        flags: SendFlags = _NO_FLAGS,
        context: object = None,
    ) -> Work:
        """Write all of `local` to the start of `remote`. `immediate` consumes a receive there."""
        if flags is _NO_FLAGS and immediate is None and type(remote) is RemoteBuffer:
            return self._send.post(_WRITE, local, remote, None, None, ALWAYS, context)
        return self._post(requests.encode_write(local, remote, immediate, flags), flags, context)

    def post_read(
        self,
        local: Local,
        remote: RemoteBuffer,
        *,
        flags: SendFlags = _NO_FLAGS,
        context: object = None,
    ) -> Work:
        """Fill all of `local` from the start of `remote`. On iWARP `local` needs REMOTE_WRITE."""
        if flags is _NO_FLAGS and type(remote) is RemoteBuffer:
            return self._send.post(_READ, local, remote, None, None, ALWAYS, context)
        return self._post(requests.encode_read(local, remote, flags), flags, context)

    def post_fetch_add(
        self,
        local: Buffer,
        remote: RemoteBuffer,
        add: int,
        *,
        flags: SendFlags = _NO_FLAGS,
        context: object = None,
    ) -> Work:
        """Add to the 64-bit integer at `remote`. The 8 bytes of `local` get its old value."""
        return self._post(requests.encode_fetch_add(local, remote, add, flags), flags, context)

    def post_compare_swap(
        self,
        local: Buffer,
        remote: RemoteBuffer,
        compare: int,
        swap: int,
        *,
        flags: SendFlags = _NO_FLAGS,
        context: object = None,
    ) -> Work:
        """Store `swap` at `remote` if that holds `compare`. `local` gets the old value."""
        encoded = requests.encode_compare_swap(local, remote, compare, swap, flags)
        return self._post(encoded, flags, context)

    def post_bind(
        self,
        window: MemoryWindow,
        local: Buffer,
        access: Access,
        *,
        flags: SendFlags = _NO_FLAGS,
        context: object = None,
    ) -> Work:
        """Open `local` to this queue pair's peer, under a fresh key: `window.remote`.

        The region needs `Access.MW_BIND`. A later send on this queue pair may carry the key at
        once; by any other route, wait for this work first. If the bind fails, or the buffer or the
        queue pair is closed while the window is bound, the window is closed.
        """
        self._handle.check_open()
        window_core = core_of(instance("window", window, MemoryWindow))
        return window_core.bind(self._core, local, access, flags, context)

    def post_invalidate(
        self, window: MemoryWindow, *, flags: SendFlags = _NO_FLAGS, context: object = None
    ) -> Work:
        """Revoke a window's key, so that the window can be bound again.

        If the peer may invalidate the same key, close the window instead: on Soft-RoCE a second
        invalidation crashes the kernel, and the peer's may be under way.
        """
        self._handle.check_open()
        return core_of(instance("window", window, MemoryWindow)).invalidate(
            self._core, flags, context
        )

    def prepare(self, requests: Iterable[Send | Write | Read], *, context: object = None) -> Batch:
        """Check and build `requests` once, for posting as one chain any number of times."""
        self._handle.check_open()
        return Batch(self, requests, context)

    def _post(self, encoded: Encoded, flags: int, context: object) -> Work:
        return self._send.post(*encoded, IF_FAILED if int(flags) & _UNSIGNALED else ALWAYS, context)
