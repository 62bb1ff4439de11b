"""The private data of a benchmark's connection, which is all the protocol that it has.

The client asks for a number of bytes. The server accepts with a packed `RemoteBuffer`, or rejects
with a line of text.
"""

from __future__ import annotations

import struct

from rdmapy.errors import FormatError, ProtocolError
from rdmapy.verbs.remote import RemoteBuffer, unpack_versioned

PORT = 7175
LARGEST_SIZE = 64 << 20

_REQUEST = struct.Struct(">2sBxQ")
_MAGIC, _VERSION = b"BQ", 1


def pack_request(size: int) -> bytes:
    return _REQUEST.pack(_MAGIC, _VERSION, size)


def unpack_request(private_data: bytes) -> int:
    """The size that a client asks for. The text of an error is fit to be sent back."""
    try:
        (size,) = unpack_versioned("request", private_data, _REQUEST, _MAGIC, _VERSION)
    except FormatError:
        raise ProtocolError(f"this port serves only rdmapy bench, protocol {_VERSION}") from None
    if not 0 < size <= LARGEST_SIZE:
        raise ProtocolError(f"the size must be from 1 to {LARGEST_SIZE} bytes, not {size}")
    return size


def unpack_reply(server: str, private_data: bytes, size: int) -> RemoteBuffer:
    try:
        remote = RemoteBuffer.unpack(private_data)
    except FormatError:
        raise ProtocolError(
            f"{server} is not a benchmark server.\nRun `rdmapy bench --listen` there."
        ) from None
    if remote.length < size:
        raise ProtocolError(f"{server} lent {remote.length} bytes when asked for {size}")
    return remote
