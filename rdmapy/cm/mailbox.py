"""The events of one of the library's own CM ids, and the steps that wait for them."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable

from rdmapy._base.core import core_of
from rdmapy._base.waiting import Exchange, Signal, until
from rdmapy.cm.addresses import explain_fault_towards
from rdmapy.cm.channel import served_channel
from rdmapy.cm.events import CMEvent, CMEventType
from rdmapy.cm.identifier import CMId
from rdmapy.cm.names import choose_source, peer_addresses, try_each
from rdmapy.cm.path_options import NO_OPTIONS, PathOptions
from rdmapy.cm.sockaddr import Address
from rdmapy.errors import ConnectionRejected, TimedOut
from rdmapy.verbs.handle import quiet

# For the kernel. Long enough for three ARP requests, after which its error is the better one.
_RESOLVE_SECONDS = 4
_UNINTERESTING = (CMEventType.TIMEWAIT_EXIT, CMEventType.ADDRESS_CHANGE)


class Mailbox:
    """Filled by the service thread."""

    def __init__(self, cm_id: CMId) -> None:
        self.id, self.core = quiet(cm_id), core_of(cm_id)
        self.events: collections.deque[CMEvent] = collections.deque()
        self.address_moved = False
        # Runs on the service thread after an event was stored.
        self.on_event: Callable[[CMEvent], None] | None = None
        # Not the mailbox itself, which its handle would then keep from being collected.
        self.signal = self.core.handle.signal = Signal()
        self.core.on_event = self._deliver

    def _deliver(self, event: CMEvent) -> None:
        self.address_moved |= event.type == CMEventType.ADDRESS_CHANGE
        if event.type in _UNINTERESTING:
            return
        self.events.append(event)
        if on_event := self.on_event:
            on_event(event)
        self.signal.notify()

    def next_event(self, deadline: float, late: str) -> Exchange[CMEvent]:
        """Raises the event's error if it has one, and TimedOut with `late` if none comes."""
        if not (yield from until(lambda: self.events or self.id.closed, self.signal, deadline)):
            raise TimedOut(late)
        self.core.handle.check_open()
        event = self.events.popleft()
        if event.error is not None:
            raise event.error
        return event

    def close(self) -> None:
        """Also breaks the cycles through the id, which the collector would take long to find."""
        self.id.close()
        self.on_event = self.core.on_event = self.core.device = None
        self.events.clear()


def resolve(
    peer: Address,
    source: str | None,
    deadline: float,
    *,
    datagram: bool = False,
    options: PathOptions = NO_OPTIONS,
) -> Exchange[Mailbox]:
    """A new id with its address and route resolved. The caller closes it."""
    name = str(peer)
    mailbox = Mailbox(served_channel().create_id(datagram=datagram))
    try:
        mailbox.core.choose(options)
        if source is not None:
            local = yield from choose_source(source, peer, deadline)
            mailbox.core.bind(local)
            if peer.lacks_zone:
                peer = peer._replace(zone=local.zone)
        mailbox.core.resolve_address(peer, _RESOLVE_SECONDS)
        late = f"{name} did not answer ARP or neighbour discovery in time; try ping(8)"
        try:
            yield from mailbox.next_event(deadline, late)
        except TimedOut:
            if fault := explain_fault_towards(peer.host):
                raise TimedOut(f"{name} did not resolve in time. {fault}") from None
            raise
        mailbox.id.resolve_route(timeout=_RESOLVE_SECONDS)
        late = f"the path to {name} was not found in time"
        if mailbox.core.fabric.uses_lids:
            late += "; check the subnet manager"
        yield from mailbox.next_event(deadline, late)
    except BaseException:
        mailbox.close()
        raise
    return mailbox


def resolve_host(
    host: str,
    port: int,
    source: str | None,
    deadline: float,
    *,
    datagram: bool = False,
    options: PathOptions = NO_OPTIONS,
) -> Exchange[Mailbox]:
    """`resolve` for the first address of `host` that RDMA reaches, for those who do not connect."""
    peers = yield from peer_addresses(host, port, deadline)

    def attempt(peer: Address, deadline: float) -> Exchange[Mailbox]:
        if len(peers) > 1:
            yield from _knock(peer, source, deadline)
        return (yield from resolve(peer, source, deadline, datagram=datagram, options=options))

    return (yield from try_each(peers, attempt, deadline))


def _knock(peer: Address, source: str | None, deadline: float) -> Exchange[None]:
    """Ask for a port on which nothing can listen. The peer's kernel refuses, if it is there."""
    mailbox = yield from resolve(peer._replace(port=0), source, deadline, datagram=True)
    with contextlib.closing(mailbox), contextlib.suppress(ConnectionRejected):
        if mailbox.core.fabric.has_datagrams:
            mailbox.id.connect()
            yield from mailbox.next_event(deadline, f"{peer.host} did not answer in time")
