"""The side that pings."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING

from rdmapy._base.checks import integer
from rdmapy._base.waiting import Exchange, deadline_after, run
from rdmapy.cm.connector import dial
from rdmapy.errors import Disconnected, ProtocolError, RdmaError, TimedOut
from rdmapy.ping import mtu, protocol
from rdmapy.ping.channel import QUEUE_SIZES, Channel
from rdmapy.verbs.enums import Access, SendFlags
from rdmapy.verbs.work import Work

if TYPE_CHECKING:
    from typing_extensions import Self

# A reply that is this late makes us check whether small packets still get through.
_STALLED_SECONDS = 0.5
# Only a completion frees entries of the send queue, but each one costs a wake-up.
_SIGNAL_EVERY = 16


class Client:
    """A connection to an rping server. After a ping has failed, it is good only for closing.

    Attributes:
        path_mtu: the most payload that one packet of the connection carries.
        server_mtu: that of the server's port, if the server is rdmapy.
    """

    def __init__(
        self,
        host: str,
        port: int = protocol.PORT,
        *,
        size: int = protocol.DEFAULT_SIZE,
        source: str | None = None,
        timeout: float,
    ) -> None:
        integer("size", size, protocol.SMALLEST_SIZE, protocol.LARGEST_SIZE)
        self._channel = run(
            dial(
                host, port, QUEUE_SIZES, Channel, deadline_after(timeout),
                source=source, responder_resources=1, initiator_depth=1,
            )
        )  # fmt: skip
        session = self._channel.session
        self.peer, self.source = session.peer, session.address[0]
        self.device = session.pd.device.name
        self.server_mtu = protocol.mtu_in_greeting(session.private_data)
        self._sequence = self._largest_echoed = 0
        self._knock: Work | None = None
        self._buffers = contextlib.ExitStack()
        try:
            self.path_mtu = session.qp.query().path_mtu or 0
            self.resize(size)
        except BaseException:
            self.close()
            raise

    def resize(self, size: int) -> None:
        """Have the following pings carry `size` bytes."""
        channel = self._channel
        self._buffers.close()
        self.size = size
        self._source, source = channel.allocate(size, Access.REMOTE_READ)
        self._buffers.callback(source.close)
        self._sink, sink = channel.allocate(size, Access.REMOTE_WRITE)
        self._buffers.callback(sink.close)
        offer = protocol.pack_offer(source.remote)
        self._offer_source = channel.message(0, offer)
        self._offer_source_signaled = channel.message(0, offer, SendFlags.NONE)
        self._offer_sink = channel.message(1, protocol.pack_offer(sink.remote))

    def ping(self, timeout: float) -> float:
        """Have the server echo one payload, check it, and return the seconds that it took."""
        sequence = self._sequence
        self._sequence += 1
        self._source[:] = sent = protocol.payload(sequence, self.size)
        self._knock = None
        name = self._channel.session.name
        try:
            seconds = run(self._exchange(sequence, timeout))
        except ProtocolError as error:
            raise ProtocolError(f"{name} is not a ping server: {error}") from None
        except (Disconnected, TimedOut) as error:
            raise self._explained(error) from None
        if (echoed := self._sink[:]) != sent:
            offset = next(i for i in range(self.size) if echoed[i] != sent[i])
            raise ProtocolError(
                f"{name} echoed a corrupt payload: byte {offset} of {self.size} is "
                f"{echoed[offset]:#04x}, not {sent[offset]:#04x}"
            )
        if self.size > self._largest_echoed:
            self._largest_echoed = self.size
        return seconds

    def _exchange(self, sequence: int, timeout: float) -> Exchange[float]:
        channel = self._channel
        first = self._offer_source if sequence % _SIGNAL_EVERY else self._offer_source_signaled
        began = time.monotonic()
        stalled = began + min(timeout / 2, _STALLED_SECONDS)
        for offer in (first, self._offer_sink):
            offer()
            if not (yield from channel.finish(channel.incoming, stalled)):
                if self.size > max(self._largest_echoed, protocol.MTUS[0]):
                    self._knock = channel.knock()
                if not (yield from channel.finish(channel.incoming, began + timeout)):
                    raise TimedOut(
                        f"{channel.session.name} did not answer a ping in {timeout:g} s."
                    )
            channel.take()
        return time.monotonic() - began

    def _explained(self, error: RdmaError) -> RdmaError:
        evidence = mtu.Evidence(
            size=self.size,
            largest_echoed=self._largest_echoed,
            path_mtu=self.path_mtu,
            server_mtu=self.server_mtu,
            small_packets_pass=self._knock is not None
            and self._knock.done
            and not self._knock.status,
        )
        if mismatch := mtu.diagnose(self._channel.session.name, evidence):
            return mismatch
        first_of_its_size = self.size > max(self._largest_echoed, protocol.DEFAULT_SIZE)
        if first_of_its_size and self.server_mtu is None:
            summary = str(error).partition("\n")[0].rstrip(".")
            error.args = (f"{summary}.\nIf the server is rping, it needs -S {self.size} or more.",)
        return error

    def close(self) -> None:
        self._channel.session.close()
        self._buffers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
