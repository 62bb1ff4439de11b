"""Queue pairs: creating, connecting and changing them. posting.py has their other half."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
from ipaddress import IPv6Address
from typing import TYPE_CHECKING, Any

from rdmapy._base.checks import instance, integer, unsigned
from rdmapy._base.core import core_of
from rdmapy._native import check, ffi, lib
from rdmapy.errors import AddressError, RdmaError
from rdmapy.verbs import transitions
from rdmapy.verbs.buffer import Buffer
from rdmapy.verbs.completion_queue import CompletionQueue
from rdmapy.verbs.endpoint import Endpoint
from rdmapy.verbs.enums import Access, LinkLayer, QPState, QPType
from rdmapy.verbs.handle import handle_of
from rdmapy.verbs.path import Path, as_gid, choose_gid, path_from_native, source_gid
from rdmapy.verbs.port import link_layer_of, mtu_bytes, query_attributes, query_gids
from rdmapy.verbs.posting import Posting
from rdmapy.verbs.qp_core import QPCapacity, QPCore
from rdmapy.verbs.shared_queue import SharedReceiveQueue, own_cq
from rdmapy.verbs.transitions import QPAttributes
from rdmapy.verbs.work import GRH_SIZE, Work

if TYPE_CHECKING:
    from rdmapy.verbs.domain import ProtectionDomain

DEFAULT_QKEY = 0x01234567  # the CM's, so that its datagram peers reach us
# 0.64 ms. The code 0, which the CM would use, stalls a sender for 655 ms.
SHORT_RNR_TIMER = 12


class QueuePair(Posting):
    """A send queue and a receive queue. Closing it flushes the work that is in flight."""

    def __init__(
        self,
        pd: ProtectionDomain,
        type: QPType,
        cq: CompletionQueue,
        *,
        recv_cq: CompletionQueue | None,
        srq: SharedReceiveQueue | None,
        max_send_wr: int,
        max_recv_wr: int,
        max_send_sge: int,
        max_recv_sge: int,
        max_inline_data: int,
        port: int | None,
        source: str | None,
        pkey_index: int,
        qkey: int,
    ) -> None:
        handle_of(pd).check_open()
        kind, device, limits, domain = QPType(type), pd.device, pd.device.limits, core_of(pd)
        shared = None if srq is None else core_of(instance("srq", srq, SharedReceiveQueue))
        cqs = own_cq("cq", cq, pd), own_cq("recv_cq", cq if recv_cq is None else recv_cq, pd)
        if shared is not None and shared.native.domain != domain.number:
            raise ValueError("srq was made in another protection domain")
        if shared is not None and recv_cq is not None and core_of(recv_cq) is not shared.tracker:
            raise ValueError("with srq, receives finish in its CQ, so leave out recv_cq")
        self._pd, self._device, self._parents = pd, domain.device, (srq, cqs)
        self._port = domain.device.choose_port(port)
        self._source = (
            None if source is None else source_gid(source, domain.device.port(self._port).gids)
        )
        self._qkey = unsigned("qkey", qkey, 32)
        self._psn = int.from_bytes(os.urandom(3), "big")
        self._announced: Endpoint | None = None
        depth, limit = limits.max_qp_wr, f"the limit of {device.name}"
        wanted = QPCapacity(
            max_send_wr=integer("max_send_wr", max_send_wr, 1, depth, limit=limit),
            max_recv_wr=0 if srq else integer("max_recv_wr", max_recv_wr, 1, depth, limit=limit),
            max_send_sge=min(integer("max_send_sge", max_send_sge, 1, 1 << 16), limits.max_sge),
            max_recv_sge=min(integer("max_recv_sge", max_recv_sge, 1, 1 << 16), limits.max_sge),
            max_inline_data=unsigned("max_inline_data", max_inline_data, 31),
        )
        self._core = core = QPCore(domain, kind, shared)
        self._handle = core.handle
        try:
            core.create(core_of(cq), shared.tracker if shared else core_of(cqs[1]), wanted)
            self._send, self._recv = core.send, core.recv
            self._initialize(pkey_index)
        except BaseException:
            self.close()
            raise

    def _initialize(self, pkey_index: int) -> None:
        init = {"state": QPState.INIT, "port": self._port, "pkey_index": pkey_index}
        if self._source is not None:
            self._describe()  # fails now if the port lacks that GID
        if self.type == QPType.UD:
            self.modify(**init, qkey=self._qkey)
            self.modify(state=QPState.RTR)
            self.modify(state=QPState.RTS, sq_psn=self._psn)
            return
        # Each region's own access decides what a peer can do.
        access = Access.REMOTE_WRITE
        if self.type == QPType.RC:
            access |= Access.REMOTE_READ
            if self._pd.device.limits.has_atomics:
                access |= Access.REMOTE_ATOMIC
        self.modify(**init, access=access)

    @property
    def pd(self) -> ProtectionDomain:
        """The protection domain that it was made in."""
        return self._pd

    @property
    def type(self) -> QPType:
        """RC, UC or UD."""
        return self._core.kind

    @property
    def number(self) -> int:
        """The queue pair number."""
        self._handle.check_open()
        return self._core.number

    @property
    def capacity(self) -> QPCapacity:
        """What it was given, which may differ from what was asked for."""
        self._handle.check_open()
        return self._core.capacity

    @property
    def state(self) -> QPState:
        """Its state now, from the device."""
        return QPState(self._core.query().qp_state)

    @property
    def endpoint(self) -> Endpoint:
        """What the peer passes to its own `connect`."""
        self._announced = endpoint = self._describe()
        return endpoint

    def _describe(self, peer: Endpoint | None = None) -> Endpoint:
        with self._handle, self._device.handle as context:
            port, gids = query_attributes(context, self._port), query_gids(context, self._port)
        # Once the peer knows a GID of ours, that is the one to use for as long as it exists.
        source = self._source
        if source is None and self._announced is not None:
            source = next((g.address for g in gids if g.address == self._announced.gid), None)
        gid = choose_gid(
            gids,
            source=source,
            peer=None if peer is None else peer.gid,
            type=None if peer is None else peer.gid_type,
        )
        self._gid_index = gid.index
        return Endpoint(
            type=self.type,
            qp_number=self._core.number,
            psn=self._psn,
            gid=gid.address,
            gid_type=gid.type,
            lid=port.lid if link_layer_of(port) == LinkLayer.INFINIBAND else 0,
            mtu=mtu_bytes(port.active_mtu),
            read_depth=self._pd.device.limits.max_responder_read_depth,
            qkey=self._qkey if self.type == QPType.UD else 0,
        )

    def connect(
        self,
        peer: Endpoint,
        *,
        service_level: int = 0,
        traffic_class: int = 0,
        ack_timeout: int = 14,
        retry_count: int = 6,
        rnr_retry: int = 7,
    ) -> None:
        """Make an RC or UC queue pair ready to talk to `peer`, which has to do the same.

        The MTU and the read depth are the smaller of the two sides'. `QPAttributes` explains the
        options: by default a silent peer fails a request in about half a second, and a peer with no
        receive posted holds it up for ever. Soft-RoCE takes a `retry_count` of 7 to mean for ever.
        `traffic_class` is the whole TOS byte of the packets that this end sends.

        Raises:
            TransitionError: the device refused. The message names the attribute or GID at fault.
        """
        instance("peer", peer, Endpoint)
        if not (fabric := self._device.fabric(self._port)).has_paths:
            raise ValueError(f"on {fabric.name} only the CM connects; use rdmapy.connect or a CMId")
        self._announced = own = self._describe(peer)
        if self.type == QPType.UD:
            raise ValueError("a UD queue pair does not connect; pass `to` with each send")
        if peer.type != self.type:
            raise ValueError(f"a {self.type.name} queue pair cannot connect to {peer.type.name}")
        path = Path(
            gid=peer.gid,
            lid=peer.lid,
            service_level=service_level,
            traffic_class=traffic_class,
            source_gid_index=self._gid_index,
        )
        # A GID is used if there is one, since the peer may be a virtual function that needs it.
        if own.lid and not any(peer.gid.packed[8:]):
            path = dataclasses.replace(path, gid=None)
        receiving: dict[str, Any] = {
            "path": path,
            "path_mtu": min(own.mtu, peer.mtu),
            "dest_qp_number": peer.qp_number,
            "rq_psn": peer.psn,
        }
        sending = {"sq_psn": own.psn}
        if self.type == QPType.RC:
            receiving.update(max_dest_rd_atomic=own.read_depth, min_rnr_timer=SHORT_RNR_TIMER)
            depth = min(peer.read_depth, self._pd.device.limits.max_initiator_read_depth)
            sending.update(
                # Adapters store a power of two, and some round up, beyond what the peer serves.
                max_rd_atomic=1 << depth.bit_length() >> 1,
                ack_timeout=unsigned("ack_timeout", ack_timeout, 5),
                retry_count=unsigned("retry_count", retry_count, 3),
                rnr_retry=unsigned("rnr_retry", rnr_retry, 3),
            )
        try:
            self.modify(state=QPState.RTR, **receiving)
            self.modify(state=QPState.RTS, **sending)
        except RdmaError:
            raise
        except BaseException:
            with contextlib.suppress(RdmaError):  # the signal handler may have closed it
                if self.state == QPState.RTR:  # interrupted halfway, where it cannot be repeated
                    self.modify(state=QPState.RTS, **sending)
            raise

    def modify(self, **attributes: Any) -> None:
        """Set exactly the given `QPAttributes`, as `ibv_modify_qp` does.

        Raises:
            TransitionError: the device refused. The message names what is missing or illegal.
        """
        with self._handle, self._device.handle as context:
            self._core.modify(*transitions.to_native(attributes, context, self._port))
        self._qkey = attributes.get("qkey", self._qkey)
        self._psn = attributes.get("sq_psn", self._psn)
        if "port" in attributes:
            self._use_port(attributes["port"])

    def _use_port(self, number: int) -> None:
        self._port = number
        with self._device.handle as context:
            port = query_attributes(context, number)
        longest = mtu_bytes(port.active_mtu) if self.type == QPType.UD else port.max_msg_sz
        self._send.native.max_length = longest or 0xFFFFFFFF

    def query(self) -> QPAttributes:
        """Its attributes now, from the device."""
        return transitions.from_native(self._core.query())

    def attach_multicast(self, gid: str | IPv6Address, *, lid: int = 0) -> None:
        """Have a UD queue pair receive a group's datagrams. `CMId.join_multicast` joins one."""
        self._change_group(gid, lid, attach=True)

    def detach_multicast(self, gid: str | IPv6Address, *, lid: int = 0) -> None:
        """Undo `attach_multicast`."""
        self._change_group(gid, lid, attach=False)

    def _change_group(self, gid: str | IPv6Address, lid: int, *, attach: bool) -> None:
        group = (as_gid("gid", gid).packed, unsigned("lid", lid, 16))
        native = ffi.new("union ibv_gid *", {"raw": group[0]})
        with self._handle as qp:
            if self.type != QPType.UD:
                raise ValueError("only a UD queue pair can be in a multicast group")
            if attach:
                check(lib.ibv_attach_mcast(qp, native, lid), f"attach to multicast group {gid}")
                self._core.groups[group] = None
            elif group in self._core.groups:
                check(lib.ibv_detach_mcast(qp, native, lid), f"detach from multicast group {gid}")
                self._core.groups.pop(group, None)
            else:
                raise ValueError(f"{self._core.name} is not attached to {gid}")

    def reply_path(self, received: Work) -> Path:
        """The way back to the sender of a datagram. Its buffer must not have been reused yet."""
        self._handle.check_open()
        details = core_of(instance("received", received, Work)).details(received)
        if received.source_qp is None:
            raise ValueError("only a datagram that was received has a sender")
        parts = (received.buffer,) if isinstance(received.buffer, Buffer) else received.buffer
        header = b"".join(part.view[:GRH_SIZE] for part in parts)[:GRH_SIZE]
        grh = ffi.new("struct ibv_grh *")
        ffi.memmove(grh, header, len(header))
        completion = ffi.new("struct ibv_wc *")
        completion.wc_flags, completion.slid = details.flags, details.source_lid
        completion.sl, completion.dlid_path_bits = details.service_level, details.path_bits
        path = ffi.new("struct ibv_ah_attr *")
        with self._handle, self._device.handle as context:
            result = lib.ibv_init_ah_from_wc(context, self._port, completion, grh, path)
        if result:  # errno is not set
            raise AddressError(
                "cannot find the way back to the sender of a datagram: its first 40 bytes have "
                "been overwritten, or it was sent to a GID that the port does not have",
                errno=errno.EADDRNOTAVAIL,
            )
        return path_from_native(path)
