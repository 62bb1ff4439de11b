"""Format NVM, Namespace Management and Namespace Attachment."""

from __future__ import annotations

import struct

from rdmapy.nvme.target.access import admit, check_reservation
from rdmapy.nvme.target.catalog import Subsystem
from rdmapy.nvme.target.controller import Controller
from rdmapy.nvme.target.namespace import COMMON_FORMATS, Namespace
from rdmapy.nvme.target.ports import ANA_GROUPS
from rdmapy.nvme.target.storage import MemoryStorage
from rdmapy.nvme.target.task import Refusal, Task
from rdmapy.nvme.wire.identify import (
    FLBAS_METADATA_IN_BLOCK,
    IDENTIFY_SIZE,
    NMIC_SHARED,
    LBAFormat,
    NamespaceInfo,
)
from rdmapy.nvme.wire.opcodes import ALL_NAMESPACES
from rdmapy.nvme.wire.status import Status

_CAPACITY_FOR_HOSTS = 1 << 30
_CREATE, _DELETE = _ATTACH, _DETACH = 0, 1
_USER_DATA_ERASE = 1
_CONTROLLER_LIST = struct.Struct(f"<{IDENTIFY_SIZE // 2}H")


def capacities(subsystem: Subsystem) -> tuple[int, int]:
    """Its bytes in all, and those that hosts may still make namespaces of."""
    namespaces = list(subsystem.namespaces.values())
    free = max(_CAPACITY_FOR_HOSTS - sum(each.size for each in namespaces if each.of_a_host), 0)
    return free + sum(each.size for each in namespaces), free


def pack_controller_list(ids: list[int]) -> bytes:
    ids = sorted(ids)[: IDENTIFY_SIZE // 2 - 1]
    return struct.pack(f"<{1 + len(ids)}H", len(ids), *ids).ljust(IDENTIFY_SIZE, b"\0")


def _choose_format(formats: tuple[LBAFormat, ...], flbas: int, dps: int) -> LBAFormat:
    """Metadata travels in the block, and protection information comes last in that."""
    if flbas & 0xF >= len(formats) or dps > 3:
        raise Refusal(Status.INVALID_FORMAT)
    chosen = formats[flbas & 0xF]
    if (chosen.ms and not flbas & FLBAS_METADATA_IN_BLOCK) or (dps and not chosen.ms):
        raise Refusal(Status.INVALID_FORMAT)
    return chosen


def format_nvm(task: Task, controller: Controller) -> None:
    settings, protection = task.command.cdw10, task.command.cdw10 >> 5 & 0xF
    if settings >> 9 & 0b111 > _USER_DATA_ERASE:
        raise Refusal(Status.INVALID_FIELD)
    chosen = []
    for namespace in controller.named_by(task.nsid):
        admit(task, controller, namespace)
        form = _choose_format(namespace.formats, settings, protection)
        if namespace.size < 1 << form.lbads:
            raise Refusal(Status.INVALID_FORMAT)
        chosen.append((namespace, form))
    catalog = controller.server.catalog
    for namespace, form in chosen:
        namespace.format(form, protection)
        namespace.set_cache(catalog.write_cache)
        catalog.announce_namespace(controller.subsystem, namespace.nsid)
    task.complete()


def manage(task: Task, controller: Controller) -> None:
    action, subsystem = task.command.cdw10 & 0xF, controller.subsystem
    if action == _CREATE:
        task.fetch(IDENTIFY_SIZE, _create)
        return
    if action != _DELETE:
        raise Refusal(Status.INVALID_FIELD)
    everything = list(subsystem.namespaces.values())
    doomed = everything if task.nsid == ALL_NAMESPACES else [_allocated(task, controller)]
    for namespace in doomed:
        check_reservation(controller, namespace, writes=True)
    for namespace in doomed:
        controller.server.catalog.remove_namespace(subsystem, namespace)
    task.complete()


def _create(task: Task, data: memoryview) -> None:
    controller, wanted = task.queue.controller, NamespaceInfo.unpack(data)
    assert controller is not None
    subsystem = controller.subsystem
    form = _choose_format(COMMON_FORMATS, wanted.flbas, wanted.dps)
    if not 0 < wanted.ncap <= wanted.nsze:
        raise Refusal(Status.INVALID_FIELD)
    if wanted.ncap < wanted.nsze:
        raise Refusal(Status.THIN_PROVISIONING_NOT_SUPPORTED)
    if wanted.anagrpid > ANA_GROUPS:
        raise Refusal(Status.INVALID_ANA_GROUP_ID)
    if wanted.nsze << form.lbads > capacities(subsystem)[1]:
        raise Refusal(Status.INSUFFICIENT_NAMESPACE_CAPACITY)
    if (nsid := subsystem.free_nsid()) is None:
        raise Refusal(Status.NAMESPACE_ID_UNAVAILABLE)
    try:
        medium = MemoryStorage(wanted.nsze * ((1 << form.lbads) + form.ms))
    except OSError:
        raise Refusal(Status.INSUFFICIENT_NAMESPACE_CAPACITY) from None
    made = subsystem.new_namespace(nsid, medium, form, wanted.dps, wanted.anagrpid or 1, None)
    made.formats, made.shared = COMMON_FORMATS, bool(wanted.nmic & NMIC_SHARED)
    made.of_a_host, made.guarded, made.attached = True, True, False
    controller.server.catalog.add_namespace(subsystem, made, None)
    task.complete(0, nsid)


def attach(task: Task, controller: Controller) -> None:
    """Or detach. Controllers come and go, so a new one gets whatever is attached to any."""
    action, namespace = task.command.cdw10 & 0xF, _allocated(task, controller)
    if action not in (_ATTACH, _DETACH):
        raise Refusal(Status.INVALID_FIELD)
    check_reservation(controller, namespace, writes=True)

    def change(task: Task, data: memoryview) -> None:
        count, *ids = _CONTROLLER_LIST.unpack(data)
        peers, named = {peer.id: peer for peer in controller.peers()}, set(ids[:count])
        if not count or len(named) != count or not named <= peers.keys():
            raise Refusal(Status.INVALID_CONTROLLER_LIST)
        before = {number for number, peer in peers.items() if peer.has(namespace)}
        after = before | named if action == _ATTACH else before - named
        if action == _ATTACH and named & before:
            raise Refusal(Status.NAMESPACE_ALREADY_ATTACHED)
        if action == _DETACH and named - before:
            raise Refusal(Status.NAMESPACE_NOT_ATTACHED)
        if action == _ATTACH and len(after) > 1 and not namespace.shared:
            raise Refusal(Status.NAMESPACE_IS_PRIVATE)
        namespace.guarded, namespace.attached = True, bool(after)
        namespace.hidden_from = peers.keys() - after
        controller.subsystem.group_changes[namespace.ana_group] += 1
        task.complete()
        for number in named:
            peers[number].announce_namespace(namespace.nsid)

    task.fetch(IDENTIFY_SIZE, change)


def _allocated(task: Task, controller: Controller) -> Namespace:
    namespace = controller.namespaces.get(task.nsid)
    if namespace is None:
        raise Refusal(Status.INVALID_NAMESPACE)
    return namespace
