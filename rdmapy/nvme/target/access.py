"""Whether a command may reach its namespace: by this path, and from this host."""

from __future__ import annotations

from rdmapy.nvme.target.controller import Controller
from rdmapy.nvme.target.namespace import Namespace
from rdmapy.nvme.target.task import Refusal, Task
from rdmapy.nvme.wire.ana import STATUS_IN_STATE
from rdmapy.nvme.wire.opcodes import IOOpcode
from rdmapy.nvme.wire.reservations import ACTIONS
from rdmapy.nvme.wire.status import Status

_READS = {IOOpcode.READ, IOOpcode.COMPARE, IOOpcode.VERIFY}
_ABOUT_RESERVATIONS = {*ACTIONS, IOOpcode.RESERVATION_REPORT}


def admit(task: Task, controller: Controller, namespace: Namespace) -> None:
    """Raises Refusal if not. A namespace that is not `guarded` admits everything."""
    if not controller.has(namespace):
        raise Refusal(Status.INVALID_NAMESPACE)
    check_path(controller, namespace)
    if namespace.reservations.type is not None:
        opcode = task.opcode if task.queue.id else None
        if opcode not in _ABOUT_RESERVATIONS:
            check_reservation(controller, namespace, writes=opcode not in _READS)


def check_path(controller: Controller, namespace: Namespace) -> None:
    if status := STATUS_IN_STATE.get(controller.ana_state(namespace)):
        raise Refusal(status, may_retry=True)


def check_reservation(controller: Controller, namespace: Namespace, *, writes: bool) -> None:
    if not namespace.reservations.allows(controller.host_id, writes=writes):
        raise Refusal(Status.RESERVATION_CONFLICT)
