"""Requests for the send queue, and their packed form, struct rp_request in post.c."""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from rdmapy._base.checks import instance, integer, unsigned
from rdmapy.verbs.address_handle import Destination
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import Opcode, SendFlags
from rdmapy.verbs.handle import Handle, Hold, hold_of
from rdmapy.verbs.remote import RemoteBuffer

if TYPE_CHECKING:
    from rdmapy.verbs.domain import ProtectionDomain

Local: TypeAlias = Buffer | Sequence[Buffer]

WRITE_WITH_IMMEDIATE, SEND_WITH_IMMEDIATE, SEND_WITH_INVALIDATE = 1, 3, 9
NO_REMOTE = bytes(20)
pack_header = struct.Struct("=BBHIQQQ").pack
_ATOMIC_SIZE = 8
_INLINE = int(SendFlags.INLINE)


class Encoded(NamedTuple):
    """The leading arguments of `WorkQueue.post`."""

    opcode: Opcode
    buffer: Buffer | tuple[Buffer, ...]
    remote: RemoteBuffer | None
    hold: Hold
    request: bytes


def buffers_of(local: Local) -> tuple[Buffer, ...]:
    parts = tuple(local) if isinstance(local, (list, tuple)) else (local,)
    for part in parts:
        if not isinstance(part, Buffer):
            raise TypeError(
                f"expected a Buffer or a list of them, not {type(part).__name__}. "
                "Register memory first, with pd.register or pd.allocate."
            )
    unsigned("the number of buffers", len(parts), 16)
    return parts


def _check_inline(opcode: Opcode, parts: tuple[Buffer, ...]) -> None:
    if opcode not in (Opcode.SEND, Opcode.WRITE):
        raise ValueError("only a send or a write can be inline")
    for part in parts:
        # The CPU copies inline data, and it may have no mapping of such memory.
        if part._region.memory is None:
            part._handle.check_open()
            raise ValueError("a bare address or a dma-buf cannot be sent inline")


def encode(
    opcode: Opcode,
    local: Local,
    remote: RemoteBuffer | None = None,
    flags: int = 0,
    *,
    variant: int | None = None,
    immediate: int = 0,
    operands: tuple[int, int, int] = (0, 0, 0),
    also_holds: Handle | None = None,
) -> Encoded:
    parts = buffers_of(local)
    flags = unsigned("flags", flags, 4)
    if flags & _INLINE:
        _check_inline(opcode, parts)
    header = pack_header(variant or opcode, flags, len(parts), immediate, *operands)
    request = header + (NO_REMOTE if remote is None else remote._remote)
    handles = [] if also_holds is None else [also_holds]
    for part in parts:
        request += part._local
        handles.append(part._handle)
    hold = handles[0] if len(handles) == 1 else hold_of(handles)
    return Encoded(opcode, local if isinstance(local, Buffer) else parts, remote, hold, request)


def encode_send(
    pd: ProtectionDomain,
    local: Local,
    to: Destination | None,
    immediate: int | None,
    invalidate: int | None,
    flags: int,
) -> Encoded:
    variant, word = None, 0
    if immediate is not None and invalidate is not None:
        raise ValueError("a send carries immediate data or a key to invalidate, not both")
    if immediate is not None:
        variant, word = SEND_WITH_IMMEDIATE, unsigned("immediate", immediate, 32)
    elif invalidate is not None:
        variant, word = SEND_WITH_INVALIDATE, unsigned("invalidate", invalidate, 32)
    if to is None:
        return encode(Opcode.SEND, local, None, flags, variant=variant, immediate=word)
    address = instance("to", to, Destination).address_handle
    if address._pd is not pd:
        raise ValueError("the address handle was made in another protection domain")
    return encode(
        Opcode.SEND,
        local,
        None,
        flags,
        variant=variant,
        immediate=word,
        operands=(address._address, to.qp_number, to.qkey),
        also_holds=address._handle,
    )


def encode_write(local: Local, remote: RemoteBuffer, immediate: int | None, flags: int) -> Encoded:
    instance("remote", remote, RemoteBuffer)
    if immediate is None:
        return encode(Opcode.WRITE, local, remote, flags)
    word = unsigned("immediate", immediate, 32)
    return encode(Opcode.WRITE, local, remote, flags, variant=WRITE_WITH_IMMEDIATE, immediate=word)


def encode_read(local: Local, remote: RemoteBuffer, flags: int) -> Encoded:
    return encode(Opcode.READ, local, instance("remote", remote, RemoteBuffer), flags)


def encode_fetch_add(local: Buffer, remote: RemoteBuffer, add: int, flags: int) -> Encoded:
    # A negative number wraps, which subtracts.
    add = integer("add", add, -(1 << 63), (1 << 64) - 1) % (1 << 64)
    return _encode_atomic(Opcode.FETCH_ADD, local, remote, flags, (add, 0, 0))


def encode_compare_swap(
    local: Buffer, remote: RemoteBuffer, compare: int, swap: int, flags: int
) -> Encoded:
    operands = (unsigned("compare", compare, 64), unsigned("swap", swap, 64), 0)
    return _encode_atomic(Opcode.COMPARE_SWAP, local, remote, flags, operands)


def _encode_atomic(
    opcode: Opcode, local: Buffer, remote: RemoteBuffer, flags: int, operands: tuple[int, int, int]
) -> Encoded:
    if instance("local", local, Buffer)._length != _ATOMIC_SIZE:
        raise ValueError(f"an atomic needs a local buffer of 8 bytes, not {local._length}")
    if instance("remote", remote, RemoteBuffer).address % _ATOMIC_SIZE:
        raise ValueError(f"an atomic needs an address aligned to 8 bytes, not {remote.address:#x}")
    return encode(opcode, local, remote, flags, operands=operands)


@dataclasses.dataclass(frozen=True)
class Send:
    """A send for `QueuePair.prepare`, with the arguments of `post_send`."""

    local: Local
    _: dataclasses.KW_ONLY
    to: Destination | None = None
    immediate: int | None = None
    invalidate: int | None = None
    flags: SendFlags = SendFlags.NONE

    def _encode(self, pd: ProtectionDomain) -> Encoded:
        return encode_send(pd, self.local, self.to, self.immediate, self.invalidate, self.flags)


@dataclasses.dataclass(frozen=True)
class Write:
    """An RDMA write for `QueuePair.prepare`, with the arguments of `post_write`."""

    local: Local
    remote: RemoteBuffer
    _: dataclasses.KW_ONLY
    immediate: int | None = None
    flags: SendFlags = SendFlags.NONE

    def _encode(self, pd: ProtectionDomain) -> Encoded:
        return encode_write(self.local, self.remote, self.immediate, self.flags)


@dataclasses.dataclass(frozen=True)
class Read:
    """An RDMA read for `QueuePair.prepare`, with the arguments of `post_read`."""

    local: Local
    remote: RemoteBuffer
    _: dataclasses.KW_ONLY
    flags: SendFlags = SendFlags.NONE

    def _encode(self, pd: ProtectionDomain) -> Encoded:
        return encode_read(self.local, self.remote, self.flags)
