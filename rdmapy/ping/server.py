"""The side that echoes."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import mmap
import time
from collections.abc import Callable

from rdmapy._waiting import Exchange, run
from rdmapy.cm.request import ConnectRequest
from rdmapy.errors import CompletionError, Disconnected, ProtocolError
from rdmapy.ping import protocol
from rdmapy.ping.channel import QUEUE_SIZES, Channel
from rdmapy.ping.serving import Server
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.enums import Access, SendFlags
from rdmapy.verbs.requests import encode_read, encode_write

# A client whose host has vanished never disconnects, so a silent one is checked on this often.
_IDLE_SECONDS = 60.0


@dataclasses.dataclass
class Visit:
    """One client's stay. `error` is None if it just left."""

    peer: tuple[str, int]
    pings: int = 0
    error: Exception | None = None


class PingServer(Server):
    """Serves any number of clients. `on_leave` hears of each, in that client's thread."""

    def __init__(
        self, host: str | None, port: int, on_leave: Callable[[Visit], None] = lambda _: None
    ) -> None:
        super().__init__(host, port)
        self._on_leave = on_leave

    def _serve(self, request: ConnectRequest) -> None:
        visit = Visit(request.peer)
        try:
            greeting = protocol.pack_greeting(_port_mtu(request))
            channel = request._reply(greeting, None, QUEUE_SIZES, Channel)
            with self._holding(channel.session), contextlib.closing(_Echo(channel, visit)) as echo:
                run(echo.serve())
        except self.CLIENT_ERRORS as error:
            just_left = isinstance(error, Disconnected) and not isinstance(error, CompletionError)
            visit.error = None if just_left or self.closed else error
        self._on_leave(visit)


class _Echo:
    def __init__(self, channel: Channel, visit: Visit) -> None:
        self._channel, self._visit = channel, visit
        self._is_iwarp = channel.session.mailbox.id._is_iwarp
        self._memory: mmap.mmap
        self._buffer: Buffer | None = None

    def serve(self) -> Exchange[None]:
        channel = self._channel
        if self._is_iwarp:  # elsewhere the queue pair is ready even if the confirmation is lost
            yield from channel.session.accepted(time.monotonic() + _IDLE_SECONDS)
        go_ahead = channel.message(0, bytes(protocol.MESSAGE_SIZE))
        # Clients repeat their offers, so the requests are rebuilt only when something changes.
        last_source: object = None
        last_sink: object = None
        while True:
            offer = yield from self._next_offer()
            if offer != last_source:
                source = protocol.unpack_offer(offer)
                local = self._room_for(source.length)
                read, last_source, last_sink = encode_read(local, source, 0), offer, None
            yield from channel.finish(channel.post(read), math.inf)
            channel.post(go_ahead)

            offer = yield from self._next_offer()
            length = self._memory.find(b"\0", 0, source.length) + 1 or source.length
            if (offer, length) != last_sink:
                sink = protocol.unpack_offer(offer)
                if sink.length < length:
                    raise ProtocolError(f"it offered {sink.length} bytes for an echo of {length}")
                write = encode_write(local[:length], sink, None, SendFlags.UNSIGNALED)
                last_sink = offer, length
            channel.post(write)
            channel.post(go_ahead)  # it cannot overtake the write
            self._visit.pings += 1

    def _next_offer(self) -> Exchange[bytes]:
        channel = self._channel
        while not (offer := (yield from channel.receive(time.monotonic() + _IDLE_SECONDS))):
            yield from channel.finish(channel.knock(), math.inf)
        return offer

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
        number = request._mailbox.id.path.port
    except ValueError:  # iWARP has no paths
        number = None
    return request.device.port(number).mtu
