"""The commands of an admin queue."""

from __future__ import annotations

from collections.abc import Callable

from rdmapy.nvme.target import blocks, identity, management, pages, reservations
from rdmapy.nvme.target.controller import (
    EVENT_REQUESTS,
    UNDER_TEMPERATURE,
    Controller,
    rounded_keep_alive,
)
from rdmapy.nvme.target.task import Refusal, Task
from rdmapy.nvme.wire import admin
from rdmapy.nvme.wire.identify import IDENTIFY_SIZE
from rdmapy.nvme.wire.logs import CommandEffects, EffectsLog
from rdmapy.nvme.wire.opcodes import AdminOpcode, Feature, LogPage
from rdmapy.nvme.wire.status import Status

_NOT_ABORTED = 1
_CURRENT, _CAPABILITIES = 0, 3
_OF_A_NAMESPACE, _CHANGEABLE = 1 << 1, 1 << 2
_COMPOSITE_SENSOR, _ALL_SENSORS = 0, 0xF


def execute(task: Task) -> None:
    controller = task.queue.controller
    assert controller is not None
    if not controller.status.ready:
        raise Refusal(Status.COMMAND_SEQUENCE_ERROR)
    handler = _HANDLERS.get(task.opcode)
    if handler is None or (controller.is_discovery and task.opcode in _MANAGEMENT):
        raise Refusal(Status.INVALID_OPCODE)
    handler(task, controller)


def _identify(task: Task, controller: Controller) -> None:
    data = identity.identify_data(controller, admin.parse_identify(task.command))
    task.give_bytes(data, IDENTIFY_SIZE)


def _get_log_page(task: Task, controller: Controller) -> None:
    request = admin.parse_log_page(task.command)
    wants_effects = request.page == LogPage.COMMAND_EFFECTS and not controller.is_discovery
    log = _effects().pack() if wants_effects else pages.log_data(controller, request)
    if request.offset % 4 or request.offset > len(log):
        raise Refusal(Status.INVALID_FIELD)
    task.give_bytes(log[request.offset :], request.length)
    if request.page == LogPage.RESERVATION_NOTIFICATION:
        controller.notifications.drop_oldest()
    if not request.retain_event:
        controller.clear_event(request.page)
        if request.page == LogPage.CHANGED_NAMESPACES:
            controller.changed_namespaces.clear()


def _effects() -> EffectsLog:
    plain = CommandEffects()
    return EffectsLog(
        admin={opcode: _MANAGEMENT.get(opcode, plain) for opcode in _HANDLERS},
        io={
            opcode: CommandEffects(changes_blocks=opcode in blocks.WRITES)
            for opcode in blocks.OPCODES
        },
    )


def _get_features(task: Task, controller: Controller) -> None:
    request = admin.parse_features(task.command)
    if request.feature == Feature.HOST_IDENTIFIER and request.value & 1:
        task.give_bytes(controller.host.host_id.bytes, 16)
    elif _of_reservations(controller, request.feature) and request.select <= _CAPABILITIES:
        value = reservations.get_feature(controller, request)
        answers = {_CURRENT: value, _CAPABILITIES: _OF_A_NAMESPACE | _CHANGEABLE}
        task.complete(0, answers.get(request.select, 0))
    elif request.feature not in controller.features or request.select > _CAPABILITIES:
        raise Refusal(Status.INVALID_FIELD)
    elif request.select == _CAPABILITIES:
        task.complete(0, _CHANGEABLE)
    else:
        values = controller.features if request.select == _CURRENT else controller.defaults
        key: int = request.feature
        if key == Feature.TEMPERATURE_THRESHOLD:
            key = _threshold_in(request.value, _COMPOSITE_SENSOR)
        task.complete(0, values[key])


def _of_reservations(controller: Controller, feature: int) -> bool:
    return feature in reservations.FEATURES and not controller.is_discovery


def _set_features(task: Task, controller: Controller) -> None:
    feature, value, _, _, save = request = admin.parse_features(task.command)
    if _of_reservations(controller, feature):
        if save:
            raise Refusal(Status.FEATURE_NOT_SAVEABLE)
        reservations.set_feature(controller, request)
        task.complete()
        return
    if feature == Feature.HOST_IDENTIFIER:
        raise Refusal(Status.COMMAND_SEQUENCE_ERROR)  # the Connect has set it
    if feature not in controller.features or (feature == Feature.POWER_MANAGEMENT and value & 0x1F):
        raise Refusal(Status.INVALID_FIELD)
    if save:
        raise Refusal(Status.FEATURE_NOT_SAVEABLE)
    if feature == Feature.TEMPERATURE_THRESHOLD:
        _set_threshold(controller, value)
        task.complete()
        return
    result = 0
    if feature == Feature.NUMBER_OF_QUEUES:
        result = value = _grant_queues(controller, value)
    elif feature == Feature.KEEP_ALIVE_TIMER:
        value = rounded_keep_alive(value)
    elif feature == Feature.VOLATILE_WRITE_CACHE:
        controller.subsystem.flush()
        controller.caches_writes = bool(value & 1)
    controller.features[feature] = value
    if feature == Feature.KEEP_ALIVE_TIMER:
        controller.watch_keep_alive()
    task.complete(0, result)


def _threshold_in(value: int, *sensors: int) -> int:
    """Which of the two temperature thresholds dword 11 selects."""
    sensor, kind = value >> 16 & 0xF, value >> 20 & 0b11
    if sensor not in sensors or kind > 1:
        raise Refusal(Status.INVALID_FIELD)
    return UNDER_TEMPERATURE if kind else Feature.TEMPERATURE_THRESHOLD


def _set_threshold(controller: Controller, value: int) -> None:
    warned = controller.warns_of_temperature
    controller.features[_threshold_in(value, _COMPOSITE_SENSOR, _ALL_SENSORS)] = value & 0xFFFF
    if controller.warns_of_temperature and not warned:
        controller.announce(LogPage.SMART)


def _grant_queues(controller: Controller, value: int) -> int:
    if 0xFFFF in (value & 0xFFFF, value >> 16):
        raise Refusal(Status.INVALID_FIELD)
    if any(map(controller.has_queue, controller.io_queues)):
        raise Refusal(Status.COMMAND_SEQUENCE_ERROR)
    most = controller.server.catalog.limits.max_io_queues
    return admin.pack_queue_count(min(admin.unpack_queue_count(value), most))


def _keep_alive(task: Task, controller: Controller) -> None:
    task.complete()


def _request_event(task: Task, controller: Controller) -> None:
    if len(controller.event_requests) >= EVENT_REQUESTS:
        raise Refusal(Status.ASYNC_EVENT_LIMIT_EXCEEDED)
    controller.event_requests.append(task)
    controller.report_events()


def _abort(task: Task, controller: Controller) -> None:
    """Only a command that waits can be aborted: for an event, a delay or a release."""
    queue_id, command_id = admin.parse_abort(task.command)
    queue = controller.io_queues.get(queue_id) if queue_id else controller.admin_queue
    victim = None if queue is None else queue.active.get(command_id)
    if victim is not None and victim in controller.event_requests:
        controller.event_requests.remove(victim)
        victim.queue.take_back(victim)
        victim.complete(Status.ABORT_REQUESTED)
    elif victim is not None and victim.plan in victim.queue.parked:
        victim.queue.abort(victim, Status.ABORT_REQUESTED)
    else:
        task.complete(0, _NOT_ABORTED)
        return
    task.complete()


_HANDLERS: dict[int, Callable[[Task, Controller], None]] = {
    AdminOpcode.GET_LOG_PAGE: _get_log_page,
    AdminOpcode.IDENTIFY: _identify,
    AdminOpcode.ABORT: _abort,
    AdminOpcode.SET_FEATURES: _set_features,
    AdminOpcode.GET_FEATURES: _get_features,
    AdminOpcode.ASYNC_EVENT_REQUEST: _request_event,
    AdminOpcode.KEEP_ALIVE: _keep_alive,
    AdminOpcode.FORMAT_NVM: management.format_nvm,
    AdminOpcode.NAMESPACE_MANAGEMENT: management.manage,
    AdminOpcode.NAMESPACE_ATTACHMENT: management.attach,
}
_MANAGEMENT: dict[int, CommandEffects] = {
    AdminOpcode.FORMAT_NVM: CommandEffects(
        changes_blocks=True, changes_namespace=True, exclusion=1
    ),
    AdminOpcode.NAMESPACE_MANAGEMENT: CommandEffects(changes_blocks=True, changes_inventory=True),
    AdminOpcode.NAMESPACE_ATTACHMENT: CommandEffects(changes_inventory=True),
}
