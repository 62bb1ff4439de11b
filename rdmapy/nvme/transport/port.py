"""Where a target listens, and the requests for queues that come in there."""

from __future__ import annotations

import functools
from collections.abc import Callable

from rdmapy._base.checks import BytesLike
from rdmapy._base.core import core_of
from rdmapy._base.event_loop import EventLoop
from rdmapy.cm.listener import listen
from rdmapy.cm.names import is_interface_or_device
from rdmapy.cm.path_options import PathOptions
from rdmapy.cm.private_data import check_private_data
from rdmapy.cm.request import ConnectRequest
from rdmapy.nvme.transport.rdma_link import RdmaLink, queue_sizes


def check_rejection(data: BytesLike) -> bytes:
    return check_private_data(data, "reject")


class QueueRequest:
    """One that is closed unanswered is rejected."""

    def __init__(self, request: ConnectRequest, loop: EventLoop) -> None:
        self._pending, self._loop = core_of(request), loop
        self.private_data, self.peer = request.private_data, request.peer
        self.reject, self.close = request.reject, request.close

    @property
    def allows_reads(self) -> bool:
        return bool(self._pending.id.asked[1])

    def accept(self, reply: bytes, depth: int, capsule_size: int, rejection: bytes) -> RdmaLink:
        """If that fails, the host gets `rejection`."""
        prepare = functools.partial(RdmaLink, self._loop, depth, capsule_size)
        return self._pending.reply(reply, None, queue_sizes(depth), prepare, rejection)


class Port:
    """Listens. After a `wake`, and whenever a request has come, `loop` calls `on_request`.

    Attributes:
        host: the IP address that it listens on, or empty for every one.
        name: what a host connects to: `address`, unless that means something on this host alone.
    """

    def __init__(
        self,
        address: str,
        port: int,
        options: PathOptions,
        loop: EventLoop,
        on_request: Callable[[Port], None],
    ) -> None:
        self._loop, self._on_request = loop, on_request
        is_local = is_interface_or_device(address)
        self._listener = listen(
            address, port, traffic_class=options.traffic_class, ack_timeout=options.ack_timeout
        )
        bound = core_of(self._listener).address
        self.host, self.number = "" if bound.ip.is_unspecified else bound.host, bound.port
        self.name = self.host if is_local else address
        core_of(self._listener).sleepers.append(self)

    def wake(self) -> None:
        self._loop.call_soon(functools.partial(self._on_request, self))

    def next_request(self) -> QueueRequest | None:
        """Raises if it can listen no more, as when its device is removed."""
        request = core_of(self._listener).next_request()
        return None if request is None else QueueRequest(request, self._loop)

    def close(self) -> None:
        core_of(self._listener).sleepers.remove(self)
        self._listener.close()
