"""The reservation commands, and their two features."""

from __future__ import annotations

from collections.abc import Container
from uuid import UUID

from rdmapy.nvme.target.access import check_path
from rdmapy.nvme.target.controller import Controller
from rdmapy.nvme.target.namespace import Namespace
from rdmapy.nvme.target.reservation_state import HostId, Reservations
from rdmapy.nvme.target.task import Refusal, Task
from rdmapy.nvme.wire import reservations as wire
from rdmapy.nvme.wire.admin import FeatureRequest
from rdmapy.nvme.wire.opcodes import ALL_NAMESPACES, Feature, IOOpcode
from rdmapy.nvme.wire.status import Status

FEATURES = Feature.RESERVATION_NOTIFICATION_MASK, Feature.RESERVATION_PERSISTENCE

_CHANGES = {
    int(IOOpcode.RESERVATION_REGISTER): Reservations.register,
    int(IOOpcode.RESERVATION_ACQUIRE): Reservations.acquire,
    int(IOOpcode.RESERVATION_RELEASE): Reservations.release,
}
_ALL_NOTICES = 0b1110
_RESERVED_PERSISTENCE = 0b01


def change(task: Task, controller: Controller, namespace: Namespace) -> None:
    """Reservation Register, Acquire or Release."""
    command = task.command
    if (
        task.opcode == IOOpcode.RESERVATION_REGISTER
        and command.cdw10 >> 30 == _RESERVED_PERSISTENCE
    ):
        raise Refusal(Status.INVALID_FIELD)

    def carry_out(task: Task, data: memoryview) -> None:
        request, namespace.guarded = wire.parse(command, data), True
        notices = _CHANGES[task.opcode](namespace.reservations, controller.host_id, request)
        if request.action is wire.AcquireAction.PREEMPT_AND_ABORT:
            preempted = wire.ReservationNotice.REGISTRATION_PREEMPTED
            _abort_commands(task, {host for host in notices if notices[host] == preempted})
        for other in controller.peers():
            if other.host_id in notices and other.has(namespace):
                other.notifications.add(namespace.nsid, notices[other.host_id])
        task.complete()

    task.fetch(wire.keys_length(command), carry_out)


def _abort_commands(preemption: Task, hosts: Container[HostId]) -> None:
    """All that these hosts have under way for the namespace, on live and on dead connections."""
    controller = preemption.queue.controller
    assert controller is not None
    queues = [queue for queue in controller.server.queues() if queue.id and queue.controller]
    active = [task for queue in queues for task in queue.active.values()]
    for task in (*active, *controller.server.late_writes):
        owner = task.queue.controller
        assert owner is not None
        same_namespace = owner.subsystem is controller.subsystem and task.nsid == preemption.nsid
        if same_namespace and owner.host_id in hosts and task.opcode != IOOpcode.FABRICS:
            task.queue.abort(task, Status.ABORTED_BY_PREEMPT)


def report(task: Task, controller: Controller, namespace: Namespace) -> None:
    length, extended = wire.parse_report(task.command)
    if not extended:  # the short form has no room for the 128-bit host ids of a fabric
        raise Refusal(Status.INCONSISTENT_HOST_ID_FORMAT)
    state = namespace.reservations
    connected = {peer.host_id: peer.id for peer in (*controller.peers(), controller)}
    registrants = tuple(
        wire.Registrant(
            host_id=host if isinstance(host, UUID) else UUID(int=0),
            key=key,
            holds=state.holds(host),
            controller_id=connected.get(host, wire.NO_CONTROLLER),
        )
        for host, key in state.keys.items()
    )
    found = wire.ReservationReport(
        generation=state.generation,
        type=state.type,
        persists=state.persists,
        registrants=registrants,
    )
    task.give_bytes(found.pack(), length)


def get_feature(controller: Controller, request: FeatureRequest) -> int:
    if request.nsid == ALL_NAMESPACES:
        raise Refusal(Status.INVALID_FIELD)
    [namespace] = _reachable(controller, request.nsid)
    if request.feature == Feature.RESERVATION_PERSISTENCE:
        return int(namespace.reservations.persists)
    return controller.notifications.masks.get(namespace.nsid, 0)


def set_feature(controller: Controller, request: FeatureRequest) -> None:
    for namespace in _reachable(controller, request.nsid):
        if request.feature == Feature.RESERVATION_PERSISTENCE:
            namespace.reservations.persists = bool(request.value & wire.PERSISTS)
        else:
            controller.notifications.masks[namespace.nsid] = request.value & _ALL_NOTICES


def _reachable(controller: Controller, nsid: int) -> list[Namespace]:
    namespaces = controller.named_by(nsid)
    for namespace in namespaces:
        check_path(controller, namespace)
    return namespaces
