"""CM ids: one end of a connection, a listener, a datagram look-up or a multicast member."""

from __future__ import annotations

import errno
import logging
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rdmapy._base.checks import BytesLike, instance, integer, unsigned
from rdmapy._base.core import core_of
from rdmapy._base.text import format_address
from rdmapy._base.waiting import deadline_after, run
from rdmapy._native import Pointer, error_number, ffi, lib
from rdmapy.cm import names, sockaddr, vendor_options
from rdmapy.cm.events import CMEventType
from rdmapy.cm.id_core import IdCore, milliseconds
from rdmapy.cm.rejects import event_error, route_error
from rdmapy.verbs.completion_queue import CompletionQueue
from rdmapy.verbs.device import Device, open_device
from rdmapy.verbs.domain import ProtectionDomain
from rdmapy.verbs.enums import QPState, QPType
from rdmapy.verbs.handle import Resource, handle_of, quiet
from rdmapy.verbs.path import Path, choose_gid
from rdmapy.verbs.port import gid_from_native
from rdmapy.verbs.queue_pair import SHORT_RNR_TIMER, QueuePair

if TYPE_CHECKING:
    from rdmapy.cm.channel import CMChannel

_log = logging.getLogger("rdmapy.cm")

_DEFAULT_READ_DEPTH = 16
_DEFAULT_RETRY_COUNT = 6  # Soft-RoCE takes 7, the most, to mean for ever


class CMId(Resource):
    """Made by `CMChannel.create_id`, or brought by a CONNECT_REQUEST event.

    A client resolves the address, then the route, connects, and on CONNECT_RESPONSE establishes or
    rejects. A server binds and listens, and accepts or rejects each request. Closing an id ends its
    connection, or rejects its unanswered request.
    """

    def __init__(self, channel: CMChannel, datagram: bool) -> None:
        self._channel = channel
        self._core = IdCore(handle_of(channel), datagram)
        self._handle = self._core.handle

    @property
    def address(self) -> tuple[str, int] | None:
        """The local host and port, once it is bound or resolved."""
        address = self._core.address
        return address if address[0] else None

    @property
    def peer(self) -> tuple[str, int] | None:
        """The peer's host and port, if there is one."""
        peer = self._core.peer
        return peer if peer[0] else None

    @property
    def device(self) -> Device:
        """The device that serves its address. It stays open while you use it."""
        core, name = self._core, self._core.device_name
        if core.device is None or core.device.closed:
            core.device = quiet(open_device(name))
        return core.device

    @property
    def path(self) -> Path:
        """The way to the peer, once the route is resolved."""
        with self._handle as native:
            if native.route.num_paths < 1 or not native.route.path_rec:
                raise ValueError("the CM id has no path until its route is resolved")
            record = native.route.path_rec
            return Path(
                gid=gid_from_native(record.dgid),
                lid=socket.ntohs(record.dlid),
                service_level=record.sl & 0xF,
                port=native.port_num,
                source_gid_index=self._source_gid_index(native.port_num),
                hop_limit=record.hop_limit or 1,
                traffic_class=record.traffic_class,
                flow_label=socket.ntohl(record.flow_label) & 0xFFFFF,
            )

    def _source_gid_index(self, port: int) -> int | None:
        """On RoCE the GID decides the VLAN, and one address may be on several."""
        own = sockaddr.parse(*self._core.address)
        if own is None or self._core.fabric.uses_lids:
            return None
        interface = sockaddr.interface_addresses().get(own._replace(port=0))
        gids = core_of(self.device).port(port).gids
        fitting = [gid for gid in gids if (gid.address, gid.interface) == (own.gid, interface)]
        return choose_gid(fitting).index if fitting else None

    def bind(self, host: str, port: int = 0, *, timeout: float | None = 30) -> None:
        """Take a local address, given as for `listen`. "::" stands for every address.

        Port 0 picks a free one. `timeout` is for looking up a name.
        """
        self._core.bind(run(names.own_addresses(host, port, deadline_after(timeout)))[0])

    def listen(self, *, backlog: int = 1024) -> None:
        """Take requests on the bound address. Each is a CONNECT_REQUEST event."""
        backlog = integer("backlog", backlog, 1, 1 << 20)
        with self._handle as native:
            self._core.check(lib.rdma_listen(native, backlog), "listen")
        _log.debug("listening on %s", format_address(self._core.address))

    def resolve_address(self, host: str, port: int, *, timeout: float = 4) -> None:
        """Find the device for a peer: ADDRESS_RESOLVED or ADDRESS_ERROR. `bind` sets a source."""
        peers = run(names.peer_addresses(host, port, deadline_after(timeout)))
        if (own := sockaddr.parse(*self._core.address)) and not own.ip.is_unspecified:
            peers.sort(key=lambda peer: peer.ip.version != own.ip.version)
        self._core.resolve_address(peers[0], timeout)

    def resolve_route(self, *, timeout: float = 4) -> None:
        """Find the path to the peer: ROUTE_RESOLVED or ROUTE_ERROR."""
        with self._handle as native:
            if not native.verbs or self._core.called is None:
                raise ValueError("resolve the address before the route")
            if lib.rdma_resolve_route(native, milliseconds(timeout)):
                raise route_error(error_number(-1), self._core.called.pair, self._core.fabric)

    def create_qp(self, pd: ProtectionDomain, cq: CompletionQueue, **options: Any) -> QueuePair:
        """`pd.create_qp`, with the type, the port and the partition that this id needs."""
        self._core.check_device("pd", instance("pd", pd, ProtectionDomain).device)
        attributes, _ = self._attributes_for(QPState.INIT)
        kind = QPType.UD if self._core.datagram else QPType.RC
        with self._handle as native:
            port = native.port_num
        return pd.create_qp(kind, cq, port=port, pkey_index=attributes.pkey_index, **options)

    def connect(
        self,
        qp: QueuePair | None = None,
        *,
        private_data: BytesLike = b"",
        responder_resources: int = _DEFAULT_READ_DEPTH,
        initiator_depth: int = _DEFAULT_READ_DEPTH,
        retry_count: int = _DEFAULT_RETRY_COUNT,
        rnr_retry: int = 7,
    ) -> None:
        """Send the request: CONNECT_RESPONSE, REJECTED or UNREACHABLE.

        A datagram look-up needs no `qp`, and ends in ESTABLISHED or UNREACHABLE. The two read
        depths are cut to what the device can do.
        """
        data = self._core.check_private_data(private_data, "connect")
        parameters, _keep = self._parameters(qp, data, responder_resources, initiator_depth)
        parameters.retry_count = unsigned("retry_count", retry_count, 3)
        parameters.rnr_retry_count = unsigned("rnr_retry", rnr_retry, 3)
        with self._handle as native:
            if self._core.called is None:
                raise ValueError("resolve the address and the route before connecting")
            self._with_qp(vendor_options.offer)
            _log.debug("requesting a connection to %s", format_address(self._core.called.pair))
            result = lib.rdma_connect(native, parameters)
        if result and error_number(result) == errno.ECONNREFUSED:  # Soft-iWARP connects at once
            refusal = event_error(
                CMEventType.REJECTED, -errno.ECONNREFUSED, b"", self._core.called.pair
            )
            assert refusal is not None
            raise refusal
        self._core.check(result, "connect")

    def establish(self) -> None:
        """Accept the server's reply. The connection is then ready, with no further event."""
        self._make_qp_ready(None)
        with self._handle as native:
            self._core.check(lib.rdma_establish(native), "accept the reply")
        _log.debug("established the connection to %s", self._peer_name)

    def accept(self, qp: QueuePair, *, private_data: BytesLike = b"", rnr_retry: int = 7) -> None:
        """Accept the request: ESTABLISHED, or REJECTED if the client refuses the reply.

        The read depths are those asked for, cut to the device's. A look-up has no further event.
        """
        data = self._core.check_private_data(private_data, "accept")
        parameters, _keep = self._parameters(instance("qp", qp, QueuePair), data, *self._core.asked)
        parameters.rnr_retry_count = unsigned("rnr_retry", rnr_retry, 3)
        if not self._core.datagram:
            self._make_qp_ready(parameters)
            self._with_qp(vendor_options.offer)
        _log.debug("accepting the request of %s", self._peer_name)
        with self._handle as native:
            # First, since a signal can come just after the call.
            unanswered, self._core.unanswered = self._core.unanswered, False
            if result := lib.rdma_accept(native, parameters):
                self._core.unanswered = unanswered
                self._core.check(result, "accept")

    def reject(self, private_data: BytesLike = b"") -> None:
        """Refuse a client's request, or a server's reply. The peer sees reason 28."""
        data = self._core.check_private_data(private_data, "reject")
        _log.debug("rejecting %s", self._peer_name)
        with self._handle as native:
            self._core.check(lib.rdma_reject(native, data, len(data)), "reject")
        self._core.unanswered = False

    def disconnect(self) -> None:
        """Flush the queue pair and end the connection: DISCONNECTED on both sides."""
        with self._handle as native:
            if not native.verbs:
                raise ValueError("the CM id is not connected")
            if self._core.qp is not None:
                self._core.qp.fail("the connection was ended")
            self._core.check(lib.rdma_disconnect(native), "disconnect")

    def join_multicast(self, group: str) -> None:
        """Join a group on the bound or resolved device: MULTICAST_JOIN or MULTICAST_ERROR.

        To receive, pass the event's `path.gid` and `path.lid` to `QueuePair.attach_multicast`.
        """
        with self._handle as native:
            result = lib.rdma_join_multicast(native, self._group(group), ffi.NULL)
            self._core.check(result, f"join {group}")

    def leave_multicast(self, group: str) -> None:
        """Undo `join_multicast`."""
        with self._handle as native:
            self._core.check(lib.rdma_leave_multicast(native, self._group(group)), f"leave {group}")

    def _group(self, group: str) -> Pointer:
        address = sockaddr.parse(group, 0)
        if address is None or not address.ip.is_multicast:
            raise ValueError(f"{group!r} is not a multicast address")
        if not self._core.datagram:
            raise ValueError("multicast needs an id that was created with datagram=True")
        return address.to_native()

    @property
    def _peer_name(self) -> str:
        return format_address(self.peer or ("an unknown peer", 0))

    def _parameters(
        self, qp: QueuePair | None, data: bytes, responder: int, initiator: int
    ) -> tuple[Pointer, Pointer]:
        """A struct rdma_conn_param, and the memory that it points to."""
        parameters, memory = ffi.new("struct rdma_conn_param *"), ffi.new("char[]", data)
        parameters.private_data, parameters.private_data_len = memory, len(data)
        if qp is None and self._core.datagram:
            return parameters, memory
        qp = instance("qp", qp, QueuePair)
        assert qp is not None
        self._core.check_device("qp", qp.pd.device)
        if qp.type != (QPType.UD if self._core.datagram else QPType.RC):
            raise ValueError(f"this CM id cannot use a {qp.type.name} queue pair")
        parameters.qp_num = qp.number
        if not self._core.datagram:
            limits = qp.pd.device.limits
            responder = unsigned("responder_resources", responder, 8)
            initiator = unsigned("initiator_depth", initiator, 8)
            parameters.responder_resources = min(responder, limits.max_responder_read_depth)
            parameters.initiator_depth = min(initiator, limits.max_initiator_read_depth)
            parameters.flow_control, parameters.srq = 1, core_of(qp).shared is not None
            self._core.qp, self._limits = core_of(qp), limits
        return parameters, memory

    def _attributes_for(self, state: QPState) -> tuple[Pointer, int]:
        attributes, mask = ffi.new("struct ibv_qp_attr *", {"qp_state": state}), ffi.new("int *")
        with self._handle as native:
            result = lib.rdma_init_qp_attr(native, attributes, mask)
        self._core.check(result, f"prepare the queue pair for {state.name}")
        return attributes, mask[0]

    def _make_qp_ready(self, accepted: Pointer | None) -> None:
        self._handle.check_open()
        if self._core.qp is None:
            raise ValueError("the CM id has no reply to accept")
        limits = self._limits
        responder = accepted.responder_resources if accepted else limits.max_responder_read_depth
        initiator = accepted.initiator_depth if accepted else limits.max_initiator_read_depth
        steps = [self._attributes_for(state) for state in (QPState.INIT, QPState.RTR, QPState.RTS)]
        self._with_qp(vendor_options.adopt)
        for attributes, mask in steps:
            self._apply_options(attributes, mask)
            attributes.max_dest_rd_atomic = min(attributes.max_dest_rd_atomic, responder)
            attributes.max_rd_atomic = min(attributes.max_rd_atomic, initiator)
            attributes.min_rnr_timer = SHORT_RNR_TIMER
            if mask:
                self._core.qp.modify(attributes, mask)

    def _apply_options(self, attributes: Pointer, mask: int) -> None:
        """The kernel gives the accepting side the client's, whatever the listener has chosen."""
        core, route = self._core, attributes.ah_attr.grh
        if core.options.ack_timeout is not None:
            attributes.timeout = core.options.ack_timeout
        if core.options.traffic_class is not None:
            route.traffic_class = core.options.traffic_class
        if mask & lib.IBV_QP_AV and attributes.ah_attr.is_global:
            core.traffic_class = route.traffic_class

    def _with_qp(self, step: Callable[[Pointer, Pointer], None]) -> None:
        if self._core.qp is not None:
            with self._handle as native, self._core.qp.handle as qp:
                step(native, qp)
