"""What goes over the wire in an rping. No I/O here.

The client offers a source buffer, which the server reads, and then a sink, into which the server
writes the text back. The server answers each offer with a go-ahead.
"""

from __future__ import annotations

import struct

from rdmapy.errors import ProtocolError
from rdmapy.verbs.remote import RemoteBuffer

PORT = 7174
SMALLEST_SIZE, DEFAULT_SIZE, LARGEST_SIZE = 23, 64, 65535
MTUS = (256, 512, 1024, 2048, 4096)

_OFFER = struct.Struct(">QII")
MESSAGE_SIZE = _OFFER.size
_LETTERS = bytes(range(65, 123))
_FILLER = _LETTERS * (LARGEST_SIZE // len(_LETTERS) + 2)
# Our server's private data, which rping ignores: a mark, a version and the MTU of its port.
_GREETING = struct.Struct(">6sBxH")
_MARK, _VERSION = b"rdmapy", 1


def payload(sequence: int, size: int) -> bytes:
    """The text of a ping, counting from 0. Servers echo up to the first NUL, so that comes last."""
    start = sequence % len(_LETTERS)
    return (b"rdma-ping-%d: " % sequence + _FILLER[start : start + size])[: size - 1] + b"\0"


def pack_offer(buffer: RemoteBuffer) -> bytes:
    return _OFFER.pack(buffer.address, buffer.rkey, buffer.length)


def check_length(message: bytes) -> bytes:
    if len(message) != MESSAGE_SIZE:
        raise ProtocolError(
            f"it sent a message of {len(message)} bytes, but those of a ping have {MESSAGE_SIZE}"
        )
    return message


def unpack_offer(message: bytes) -> RemoteBuffer:
    address, rkey, size = _OFFER.unpack(check_length(message))
    if not 0 < size <= LARGEST_SIZE:
        raise ProtocolError(f"it offered {size} bytes, but a ping has from 1 to {LARGEST_SIZE}")
    if address + size > 1 << 64:
        raise ProtocolError(f"it offered {size} bytes at {address:#x}, which cannot exist")
    return RemoteBuffer(address, size, rkey)


def pack_greeting(mtu: int) -> bytes:
    return _GREETING.pack(_MARK, _VERSION, mtu)


def mtu_in_greeting(private_data: bytes) -> int | None:
    """None if the server did not say."""
    mark, version, mtu = _GREETING.unpack_from(private_data.ljust(_GREETING.size, b"\0"))
    return int(mtu) if (mark, version) == (_MARK, _VERSION) and mtu in MTUS else None
