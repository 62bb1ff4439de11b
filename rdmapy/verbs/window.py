"""Type 2 memory windows: a key for a part of a region, which can be revoked."""

from __future__ import annotations

import errno
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING

from rdmapy._base.checks import instance, unsigned
from rdmapy._native import address_of, check, created, ffi, lib
from rdmapy.errors import VerbsError
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import Access, Opcode
from rdmapy.verbs.handle import Handle, Rank, Resource
from rdmapy.verbs.remote import RemoteBuffer
from rdmapy.verbs.requests import NO_REMOTE, Encoded, pack_header
from rdmapy.verbs.work import Work

if TYPE_CHECKING:
    from rdmapy.verbs.domain import ProtectionDomain
    from rdmapy.verbs.posting import Posting

_REMOTE_WRITES = int(Access.REMOTE_WRITE | Access.REMOTE_ATOMIC)
_REMOTE = _REMOTE_WRITES | int(Access.REMOTE_READ)
_MW_BIND = int(Access.MW_BIND)
_FENCE_OR_UNSIGNALED = 2  # bits
_BIND = int(Opcode.BIND)
_pack_remote = struct.Struct("=QQI").pack  # the `remote` member of a request in post.c
_SOFTWARE_VENDORS = (0, 0xFFFFFF)


# The last key byte that each window index was bound with. An adapter may give a new window the
# index of one just closed, and a revoked key must stay dead for as long as eight bits allow.
_last_key_bytes = bytearray(4093)


def window_rights(access: Access) -> int:
    rights = int(access) if type(access) is Access else unsigned("access", access, 32)
    if not rights or rights & ~_REMOTE:
        raise ValueError("access must be REMOTE_READ, REMOTE_WRITE or REMOTE_ATOMIC, and no more")
    return rights


def checks_window_range(pd: ProtectionDomain) -> bool:
    """Soft-RoCE checks an access against the window's region, but not against the window."""
    attributes = ffi.new("struct ibv_device_attr *")
    with pd._device._handle as context:
        check(lib.ibv_query_device(context, attributes), f"query {pd._device.name}")
    return attributes.vendor_id not in _SOFTWARE_VENDORS


class NativeWindow:
    """A window without guards. `on_closed` runs once its key is certainly dead."""

    __slots__ = ("_mw", "address", "handle", "key", "on_closed")

    def __init__(self, pd: ProtectionDomain, parent: Handle) -> None:
        """`parent` is the domain's handle, or one below it."""
        self.on_closed: Callable[[], None] | None = None
        with parent:
            self._mw = mw = lib.ibv_alloc_mw(pd._handle.pointer, lib.IBV_MW_TYPE_2)
            created(mw, "create a memory window")
            self.handle = Handle("memory window", mw, self._deallocate, (parent,), Rank.WINDOW)
            self.address = address_of(mw)
            self.key: int = mw.rkey

    def next_key(self) -> int:
        place = (self.key >> 8) % len(_last_key_bytes)
        byte = _last_key_bytes[place] + 1 & 0xFF
        if byte == self.key & 0xFF:
            byte = byte + 1 & 0xFF
        _last_key_bytes[place] = byte
        return self.key & ~0xFF | byte

    def encode_bind(self, local: Buffer, key: int, rights: int, flags: int) -> bytes:
        header = pack_header(_BIND, flags, 0, key, self.address, local._region.native, rights)
        return header + _pack_remote(local._address, local._length, key)

    def bound_to(self, key: int) -> None:
        """The next bind has to present this key, and providers do not store it."""
        self._mw.rkey = self.key = key

    def _deallocate(self) -> int:
        result: int = lib.ibv_dealloc_mw(self._mw)
        on_closed, self.on_closed = self.on_closed, None
        if on_closed is not None and result in (0, errno.EIO):
            on_closed()
        return result


class _Binding(Handle):
    """The time from a bind until its key is dead.

    It is a child of the queue pair and of the buffer, neither of which may go while the key works.
    Closing either of them closes the window, which is the one way to revoke a key at once.
    """

    __slots__ = ("_listeners", "_live", "_window", "invalidating", "remote", "revoked")

    def __init__(
        self, window: MemoryWindow, qp: Posting, local: Buffer, remote: RemoteBuffer
    ) -> None:
        self._window = window._handle
        self._live = window._live
        self._listeners = qp._recv.tracker.on_invalidated
        self.remote = remote
        self.revoked = True  # for now: if a parent is closed, the window must be spared
        self.invalidating = False
        super().__init__("binding", None, self._end, (qp._handle, local._handle), Rank.WINDOW)
        self.users += 1  # the key, which another thread may be in the middle of revoking
        self.revoked = False
        self._live[self] = None
        self._listeners[remote.rkey] = self.mark_revoked
        if self.closed:  # by another thread, just now
            self.close()

    def mark_revoked(self) -> None:
        was_revoked, self.revoked = self.revoked, True
        if not was_revoked:
            self.users -= 1
            self.close()

    def close(self) -> None:
        if not self.revoked:
            self._window.close()
        super().close()

    def _end(self) -> None:
        self._live.pop(self, None)
        self._listeners.pop(self.remote.rkey, None)


class MemoryWindow(Resource):
    """Bind it with `QueuePair.post_bind`. Closing it revokes its key at once.

    On Soft-RoCE its key opens the whole region, whatever range it was bound to. `FastRegPool`
    makes up for that.
    """

    def __init__(self, pd: ProtectionDomain) -> None:
        self._pd = pd
        self._binding: _Binding | None = None
        self._local: Buffer | None = None
        live: dict[_Binding, None] = {}
        self._live = live
        pd._handle.check_open()
        if not pd._device._context.limits.has_windows:
            action = f"create a memory window on {pd._device.name}"
            raise VerbsError._from_errno(errno.EOPNOTSUPP, action, "It has no type 2 windows.")

        def end_bindings() -> None:
            for binding in live.copy():
                binding.mark_revoked()

        self._native = NativeWindow(pd, pd._handle)
        self._native.on_closed = end_bindings
        self._handle = self._native.handle

    @property
    def bound(self) -> bool:
        """False again once an invalidation was posted, or the peer's has been received."""
        self._handle.check_open()
        binding = self._binding
        return binding is not None and not binding.revoked and not binding.invalidating

    @property
    def remote(self) -> RemoteBuffer:
        """The bound range, with the window's key."""
        if not self.bound or self._binding is None:
            raise ValueError("the memory window is not bound")
        return self._binding.remote

    def _bind(
        self, qp: Posting, local: Buffer, access: Access, flags: int, context: object
    ) -> Work:
        flags, rights = unsigned("flags", flags, _FENCE_OR_UNSIGNALED), window_rights(access)
        region = instance("local", local, Buffer)._region
        if self._pd is not qp._pd or region.domain >> 1 != self._pd._number:
            raise ValueError("window, buffer and queue pair must share a protection domain")
        if not int(region.access) & _MW_BIND:
            raise ValueError("the buffer was not registered with Access.MW_BIND")
        if not local._length:
            raise ValueError("a window cannot be bound to an empty buffer")
        if self.bound:
            qp._recv.tracker.collect()  # the peer's invalidation may be waiting there
        with self._handle, local._handle, qp._handle:
            previous = self._binding
            if previous and not previous.revoked and qp._handle not in previous.parents:
                raise ValueError("the memory window is still bound through another queue pair")
            if self.bound:
                raise ValueError("the memory window is still bound; invalidate it first")
            remote = RemoteBuffer(local._address, local._length, self._native.next_key())
            request = self._native.encode_bind(local, remote.rkey, rights, flags)
            self._binding = binding = _Binding(self, qp, local, remote)
            work = self._post(qp, Opcode.BIND, local, binding, request, flags, context)
            self._native.bound_to(remote.rkey)
            self._local = local
        return work

    def _invalidate(self, qp: Posting, flags: int, context: object) -> Work:
        flags = unsigned("flags", flags, _FENCE_OR_UNSIGNALED)
        qp._recv.tracker.collect()
        with self._handle, qp._handle:
            binding, local = self._binding, self._local
            if binding is None or local is None or binding.revoked:
                raise ValueError("the memory window is not bound, so it cannot be invalidated")
            if qp._handle not in binding.parents:
                raise ValueError("the memory window was bound through another queue pair")
            again, binding.invalidating = binding.invalidating, True
            if again:
                raise ValueError("the memory window is being invalidated already")
            request = pack_header(Opcode.INVALIDATE, flags, 0, binding.remote.rkey, 0, 0, 0)
            return self._post(
                qp, Opcode.INVALIDATE, local, binding, request + NO_REMOTE, flags, context
            )

    def _post(
        self,
        qp: Posting,
        opcode: Opcode,
        local: Buffer,
        binding: _Binding,
        request: bytes,
        flags: int,
        context: object,
    ) -> Work:
        window = self._handle

        def conclude(work: Work) -> None:
            if work.status:
                window.close()  # the device may or may not still honour the key
            elif opcode is Opcode.INVALIDATE:
                binding.mark_revoked()

        hold = local._handle if opcode is Opcode.BIND else ()
        try:
            encoded = Encoded(opcode, local, binding.remote, hold, request)
            return qp._post(encoded, flags, context, conclude)
        except Exception:  # refused, so nothing has changed
            if opcode is Opcode.BIND:
                binding.mark_revoked()
            binding.invalidating = False
            raise
        except BaseException:
            window.close()  # interrupted: nobody knows whether the device has the request
            raise
