"""The side that echoes."""

from __future__ import annotations

import contextlib
import mmap
import time

from rdmapy._base.core import core_of
from rdmapy._base.waiting import Exchange, run
from rdmapy.cm.request import ConnectRequest
from rdmapy.errors import ProtocolError
from rdmapy.ping import protocol
from rdmapy.ping.channel import QUEUE_SIZES, Channel
from rdmapy.ping.serving import Server, Visit
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import Access, SendFlags
from rdmapy.verbs.requests import encode_read, encode_write

_CONFIRM_SECONDS = 60
_UNSIGNALED = SendFlags.UNSIGNALED


class PingServer(Server):
    """Serves any number of clients, of rdmapy or of rping."""

    def _serve(self, request: ConnectRequest, visit: Visit) -> None:
        greeting = protocol.pack_greeting(_port_mtu(request))
        channel = core_of(request).reply(greeting, None, QUEUE_SIZES, Channel)
        with self._holding(channel.session), contextlib.closing(_Echo(channel, visit)) as echo:
            run(echo.serve())


class _Echo:
    def __init__(self, channel: Channel, visit: Visit) -> None:
        self._channel, self._visit = channel, visit
        self._is_iwarp = channel.session.is_iwarp
        self._memory: mmap.mmap
        self._buffer: Buffer | None = None

    def serve(self) -> Exchange[None]:
        channel = self._channel
        if self._is_iwarp:  # elsewhere the queue pair is ready even if the confirmation is lost
            yield from channel.session.accepted(time.monotonic() + _CONFIRM_SECONDS)
        go_ahead = channel.message(0, bytes(protocol.MESSAGE_SIZE))
        # Clients repeat their offers, so the requests are rebuilt only when something changes.
        last_source: object = None
        last_sink: object = None
        while True:
            offer = yield from channel.receive()
            if offer != last_source:
                source = protocol.unpack_offer(offer)
                local = self._room_for(source.length)
                read = channel.prepare(encode_read(local, source, 0))
                last_source, last_sink = offer, None
            yield from channel.insist(read())
            go_ahead()

            offer = yield from channel.receive()
            length = self._memory.find(b"\0", 0, source.length) + 1 or source.length
            if (offer, length) != last_sink:
                sink = protocol.unpack_offer(offer)
                if sink.length < length:
                    raise ProtocolError(f"it offered {sink.length} bytes for an echo of {length}")
                write = channel.prepare(encode_write(local[:length], sink, None, _UNSIGNALED))
                last_sink = offer, length
            write()
            go_ahead()  # it cannot overtake the write
            self._visit.pings += 1

    def _room_for(self, size: int) -> Buffer:
        if self._buffer is None or len(self._buffer) < size:
            self.close()
            # On iWARP, the answer to a read is a write by the peer.
            access = Access.REMOTE_WRITE if self._is_iwarp else Access.NONE
            self._memory, self._buffer = self._channel.allocate(size, access)
        return self._buffer[:size]

    def close(self) -> None:
        if self._buffer is not None:
            self._buffer.close()


def _port_mtu(request: ConnectRequest) -> int:
    try:
        number = core_of(request).mailbox.id.path.port
    except ValueError:  # iWARP has no paths
        number = None
    return request.device.port(number).mtu
