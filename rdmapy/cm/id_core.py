"""The inside of a CM id, which the library's own connections use as well."""

from __future__ import annotations

import contextlib
import errno
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from rdmapy._base.checks import BytesLike
from rdmapy._base.core import core_of
from rdmapy._base.host import errno_error
from rdmapy._base.text import format_address
from rdmapy._base.waiting import deadline_after
from rdmapy._native import Pointer, error_number, ffi, lib
from rdmapy.cm import addresses, sockaddr
from rdmapy.cm.events import CMEvent, CMEventType
from rdmapy.cm.path_options import NO_OPTIONS, PathOptions
from rdmapy.cm.private_data import check_private_data
from rdmapy.cm.rejects import event_error, gave_up
from rdmapy.cm.sockaddr import Address
from rdmapy.errors import VerbsError
from rdmapy.verbs.context import device_name
from rdmapy.verbs.device import Device
from rdmapy.verbs.enums import QPState
from rdmapy.verbs.fabric import ROCE, Fabric, fabric_of
from rdmapy.verbs.handle import Handle
from rdmapy.verbs.path import path_from_native
from rdmapy.verbs.qp_core import QPCore

if TYPE_CHECKING:
    from rdmapy.cm.identifier import CMId

_log = logging.getLogger("rdmapy.cm")

_NOWHERE = ("", 0)
_ENDS_THE_QP = {
    CMEventType.REJECTED: "the connection was rejected",
    CMEventType.DISCONNECTED: "the connection was ended",
    CMEventType.DEVICE_REMOVAL: "the device was removed",
}


class IdCore:
    """It refers to no `CMId`.

    Attributes:
        called: the peer that it was resolved for.
        asked: the read depths of the request that brought it.
        traffic_class: that of its queue pair's packets, once that is known.
        on_event: on the served channel, the service thread calls this with each event.
    """

    def __init__(self, channel: Handle, datagram: bool) -> None:
        self.datagram = datagram
        self.device: Device | None = None
        self.qp: QPCore | None = None
        self.called: Address | None = None
        self.asked = (0, 0)
        self.unanswered = False
        self.options = NO_OPTIONS
        self.traffic_class: int | None = None
        self._fabric: Fabric | None = None
        self.on_event: Callable[[CMEvent], None] | None = None
        self.handle = Handle("CM id", None, (channel,))

    @property
    def address(self) -> tuple[str, int]:
        """With no host and port 0 if there is none, as for `peer`."""
        with self.handle as native:
            address = sockaddr.from_native(lib.rdma_get_local_addr(native))
        return _NOWHERE if address is None else address.pair

    @property
    def peer(self) -> tuple[str, int]:
        with self.handle as native:
            address = self.called or sockaddr.from_native(lib.rdma_get_peer_addr(native))
        return _NOWHERE if address is None else address.pair

    @property
    def device_name(self) -> str:
        with self.handle as native:
            if not native.verbs:
                raise ValueError("the CM id has no device until it has an address of its own")
            return device_name(native.verbs.device)

    @property
    def fabric(self) -> Fabric:
        """RoCE until it has a port."""
        with self.handle as native:
            if self._fabric is None and native.verbs and native.port_num:
                with contextlib.suppress(VerbsError):  # the device has gone
                    self._fabric = fabric_of(native.verbs, native.port_num)
        return self._fabric or ROCE

    def choose(self, options: PathOptions) -> None:
        """Before the route is resolved, or it listens."""
        self.options = options
        chosen = {
            lib.RDMA_OPTION_ID_TOS: options.traffic_class,
            lib.RDMA_OPTION_ID_ACK_TIMEOUT: options.ack_timeout,
        }
        given = {name: value for name, value in chosen.items() if value is not None}
        with self.handle as native:
            for name, value in given.items():
                byte = ffi.new("uint8_t *", value)
                result = lib.rdma_set_option(native, lib.RDMA_OPTION_ID, name, byte, 1)
                self.check(result, "set the traffic class or the ACK timeout")

    def bind(self, address: Address, *, own_version_only: bool = False) -> None:
        action = f"bind to {format_address(address.pair)}"
        with self.handle as native:
            addresses.check_usable(address, action, wildcard_ok=True)
            if address.ip.version == 6 and address.ip.is_unspecified:
                only = ffi.new("int *", own_version_only)  # whatever the host's default
                option = (lib.RDMA_OPTION_ID, lib.RDMA_OPTION_ID_AFONLY)
                lib.rdma_set_option(native, *option, only, ffi.sizeof("int"))
            if lib.rdma_bind_addr(native, address.to_native()):
                raise addresses.bind_error(error_number(-1), address, action)

    def resolve_address(self, peer: Address, timeout: float) -> None:
        with self.handle as native:
            addresses.check_usable(peer, f"reach {format_address(peer.pair)}", wildcard_ok=False)
            _log.debug("resolving the address %s", format_address(peer.pair))
            before, self.called = self.called, peer
            if lib.rdma_resolve_addr(native, ffi.NULL, peer.to_native(), milliseconds(timeout)):
                code, self.called = error_number(-1), before
                raise addresses.resolve_error(code, peer.pair)

    def check(self, result: int, action: str) -> None:
        if not result:
            return
        code = error_number(result)
        was_reset = code == errno.ECONNRESET and self.unanswered  # as iWARP says it
        if was_reset or (code == errno.EINVAL and self.client_gave_up()):
            raise gave_up(self.peer)
        advice = "The CM id is not at that step." if code == errno.EINVAL else ""
        raise errno_error(VerbsError, code, action, advice)

    def client_gave_up(self) -> bool:
        """The kernel drops the events of a request until it is accepted, so we have to ask."""
        if not self.unanswered:
            return False
        attributes = ffi.new("struct ibv_qp_attr *", {"qp_state": QPState.INIT})
        with self.handle as native:
            return bool(lib.rdma_init_qp_attr(native, attributes, ffi.new("int *")))

    def check_private_data(self, data: BytesLike, step: str) -> bytes:
        return check_private_data(data, step, datagram=self.datagram, fabric=self.fabric)

    def check_device(self, name: str, device: Device) -> None:
        if device.name != self.device_name:
            raise ValueError(
                f"{name} is on {device.name}, but this connection goes through {self.device_name}"
            )

    def take_event(self, cm_id: CMId, copy: Pointer, listener: CMId | None) -> CMEvent:
        kind, status = CMEventType(copy.type), copy.status
        data = ffi.buffer(copy.private_data, copy.private_data_length)[:]
        peer = self.peer if self.peer[0] else ("an unknown peer", 0)
        _log.debug("%s: %s, status %d", format_address(peer), kind.text, status)
        depths = copy.connection.responder_resources, copy.connection.initiator_depth
        if listener is not None:
            self.asked, self.unanswered = depths, not self.datagram
            self.options = core_of(listener).options
        if self.qp is not None and kind == CMEventType.ESTABLISHED and not self.fabric.has_paths:
            self.qp.entered(QPState.RTS)  # there the kernel moves the queue pair
        elif self.qp is not None and kind in _ENDS_THE_QP and self.on_event is None:
            self.qp.fail(_ENDS_THE_QP[kind])
        has_path = self.datagram and kind in (CMEventType.ESTABLISHED, CMEventType.MULTICAST_JOIN)
        return CMEvent(
            type=kind,
            id=cm_id,
            listener=listener,
            status=status,
            error=event_error(kind, status, data, peer, datagram=self.datagram, fabric=self.fabric),
            private_data=data,
            responder_resources=depths[0],
            initiator_depth=depths[1],
            qp_number=copy.qp_number,
            qkey=copy.qkey,
            path=path_from_native(copy.path) if has_path else None,
        )


def milliseconds(timeout: float) -> int:
    deadline_after(timeout)  # checks it
    return max(1, int(min(3600 if timeout is None else timeout, 3600) * 1000))
