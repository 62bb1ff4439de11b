"""Whether a command may reach its namespace by this path."""

from __future__ import annotations

from rdmapy.nvme.target.controller import Controller
from rdmapy.nvme.target.namespace import Namespace
from rdmapy.nvme.target.task import Refusal, Task
from rdmapy.nvme.wire.ana import STATUS_IN_STATE


def admit(task: Task, controller: Controller, namespace: Namespace) -> None:
    """Raises Refusal if not. A namespace that is not `guarded` admits everything."""
    if status := STATUS_IN_STATE.get(controller.ana_state(namespace)):
        raise Refusal(status, may_retry=True)
