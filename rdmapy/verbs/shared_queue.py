"""Shared receive queues."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING

from rdmapy._base.checks import instance, integer
from rdmapy._base.core import core_of
from rdmapy._base.host import errno_error
from rdmapy._native import check, ffi, lib
from rdmapy.errors import VerbsError
from rdmapy.verbs.completion_queue import CompletionQueue
from rdmapy.verbs.enums import DeviceEventType
from rdmapy.verbs.events import DeviceEvent
from rdmapy.verbs.failures import Health
from rdmapy.verbs.handle import Handle, Rank, handle_of
from rdmapy.verbs.posting import Receiving
from rdmapy.verbs.work_queue import WorkQueue

if TYPE_CHECKING:
    from rdmapy.verbs.domain import ProtectionDomain


def own_cq(name: str, cq: CompletionQueue, pd: ProtectionDomain) -> CompletionQueue:
    (device,) = handle_of(instance(name, cq, CompletionQueue)).parents
    if device.parents != core_of(pd).device.handle.parents:
        handle_of(cq).check_open()
        handle_of(pd).check_open()
        raise ValueError(f"{name} is on {device.name}, but the domain on {pd.device.name}")
    return cq


class SharedReceiveQueue(Receiving):
    """Receives for any queue pair that was created with it. `Work.qp_number` tells which."""

    def __init__(self, pd: ProtectionDomain, cq: CompletionQueue, depth: int, sges: int) -> None:
        self._pd, self._cq = pd, own_cq("cq", cq, pd)
        domain, tracker, device, limits = core_of(pd), core_of(cq), pd.device, pd.device.limits
        action = f"create a shared receive queue on {device.name}"
        if not limits.max_srq_wr:
            raise errno_error(VerbsError, errno.EOPNOTSUPP, action)
        limit = f"the limit of {device.name}"
        self._depth = depth = integer("max_recv_wr", depth, 1, limits.max_srq_wr, limit=limit)
        sges = min(integer("max_recv_sge", sges, 1, 1 << 16), limits.max_srq_sge)
        token, targets, inbox = (
            lib.rp_new_token(),
            domain.device.context.targets,
            domain.device.inbox,
        )
        attributes = ffi.new("struct ibv_srq_init_attr *")
        attributes.srq_context = ffi.cast("void *", token)
        attributes.attr.max_wr, attributes.attr.max_sge = depth, sges
        health = Health("a shared receive queue", 0, (tracker,))
        self._core = self._recv = queue = WorkQueue(
            tracker, health, is_send=False, domain=domain.number, depth=depth, max_buffers=sges
        )

        def on_event(event: DeviceEvent) -> None:
            if event.type != DeviceEventType.SRQ_LIMIT_REACHED:
                health.stop(f"the device reported: {event.type.text}")
                queue.native.failed = True
                queue.flush()
            if event.type not in (DeviceEventType.DEVICE_FATAL, DeviceEventType.CQ_ERROR):
                inbox.deliver(event)

        def destroy() -> None:
            targets.pop(token, None)
            tracker.users.discard(token)
            queue.detach()
            queue.handle.free()
            health.closed = True
            health.stop("the queue was closed")
            queue.flush()

        self._handle = queue.handle = handle = Handle(
            "shared receive queue", destroy, None, Rank.SHARED_QUEUE
        )
        handle.attach((domain.handle, tracker.handle))
        with handle:
            queue.native.srq = handle.create(
                action, lib.ibv_create_srq, domain.handle.pointer, attributes,
                destructor=lib.ibv_destroy_srq,
            )  # fmt: skip
            queue.native.opcodes = 1
            targets[token] = on_event
            tracker.users.add(token)

    def notify_below(self, count: int) -> None:
        """Raise one SRQ_LIMIT_REACHED device event when fewer than `count` receives are left."""
        attributes = ffi.new("struct ibv_srq_attr *")
        attributes.srq_limit = integer("count", count, 0, self._depth, limit="max_recv_wr")
        with self._handle as srq:
            check(lib.ibv_modify_srq(srq, attributes, lib.IBV_SRQ_LIMIT), "set the queue's limit")
