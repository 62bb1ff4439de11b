"""The Fabrics commands."""

from __future__ import annotations

from typing import NoReturn

from rdmapy.nvme.target import authentication
from rdmapy.nvme.target.catalog import Subsystem
from rdmapy.nvme.target.controller import Controller
from rdmapy.nvme.target.identity import VERSION
from rdmapy.nvme.target.records import ORIGIN
from rdmapy.nvme.target.task import Refusal, Task
from rdmapy.nvme.wire.admin import unpack_queue_count
from rdmapy.nvme.wire.connect import (
    ANY_CONTROLLER,
    AUTHENTICATE,
    DISABLE_SQ_FLOW_CONTROL,
    ConnectCommand,
    ConnectData,
    result_blaming,
)
from rdmapy.nvme.wire.nqn import check_nqn
from rdmapy.nvme.wire.opcodes import FabricsType, Feature
from rdmapy.nvme.wire.properties import Capabilities, Property, parse_property, property_size
from rdmapy.nvme.wire.status import Status

_READY_TIMEOUT = 30  # in half seconds


def refuse_before_connect(task: Task) -> NoReturn:
    raise Refusal(Status.COMMAND_SEQUENCE_ERROR)


def execute(task: Task) -> None:
    kind, controller = task.nsid & 0xFF, task.queue.controller
    if kind == FabricsType.CONNECT:
        _begin_connect(task)
    elif controller is None:
        refuse_before_connect(task)
    elif kind in (FabricsType.AUTHENTICATION_SEND, FabricsType.AUTHENTICATION_RECEIVE):
        authentication.execute(task)
    elif task.queue.locked:
        authentication.refuse(task)
    elif task.queue.id or kind not in (FabricsType.PROPERTY_GET, FabricsType.PROPERTY_SET):
        raise Refusal(Status.INVALID_OPCODE)
    else:
        _access_property(task, controller, writes=kind == FabricsType.PROPERTY_SET)


def _access_property(task: Task, controller: Controller, *, writes: bool) -> None:
    offset, size, value = parse_property(task.command)
    depth = controller.server.catalog.limits.max_queue_depth
    properties = {
        Property.CAPABILITIES: Capabilities(mqes=depth - 1, cqr=True, to=_READY_TIMEOUT),
        Property.VERSION: VERSION,
        Property.CONFIGURATION: controller.configuration,
        Property.STATUS: controller.status,
    }
    if offset not in properties or size != property_size(offset):
        raise Refusal(Status.INVALID_FIELD)
    if not writes:
        task.complete(0, int(properties[offset]))
    elif offset == Property.CONFIGURATION:
        controller.configure(value)
        task.complete()
    else:
        raise Refusal(Status.INVALID_FIELD)


def _invalid(field: str) -> Refusal:
    return Refusal(Status.CONNECT_INVALID_PARAMETERS, result_blaming(field))


def _begin_connect(task: Task) -> None:
    if task.queue.controller is not None:
        raise Refusal(Status.COMMAND_SEQUENCE_ERROR)
    task.queue.last_connect = task.queue.heard
    task.fetch(ConnectData.SIZE, _connect)


def _connect(task: Task, view: memoryview) -> None:
    queue = task.queue
    if queue.controller is not None:  # by another Connect, while the data was on its way
        raise Refusal(Status.COMMAND_SEQUENCE_ERROR)
    command, data = ConnectCommand.from_command(task.command), ConnectData.unpack(view)
    origin = queue.origin._replace(host_nqn=data.host_nqn, subsystem=data.subsystem_nqn)
    task.entry[ORIGIN] = origin
    if command.record_format:
        raise Refusal(Status.CONNECT_INCOMPATIBLE_FORMAT)
    if command.queue_id != queue.id:
        raise _invalid("queue_id")
    if not 0 < command.sq_size < queue.depth:
        raise _invalid("sq_size")
    subsystem = queue.server.catalog.find(data.subsystem_nqn)
    if subsystem is None:
        raise _invalid("subsystem_nqn")
    if queue.id:
        controller = _join_controller(task, data)
    else:
        controller = _make_controller(task, subsystem, data, command.keep_alive_ms)
    queue.controller, queue.size = controller, command.sq_size + 1
    queue.flow_control = not command.attributes & DISABLE_SQ_FLOW_CONTROL
    task.entry[ORIGIN] = queue.origin = origin._replace(controller_id=controller.id)
    if authentication.credentials_for(queue) is None:
        queue.set_locked(False)
        task.complete(0, controller.id)
    else:
        queue.login = authentication.Login(queue)
        queue.login.require()
        task.complete(0, controller.id | AUTHENTICATE)


def _make_controller(
    task: Task, subsystem: Subsystem, data: ConnectData, keep_alive_ms: int
) -> Controller:
    if data.controller_id != ANY_CONTROLLER:
        raise _invalid("controller_id")
    try:
        if data.host_nqn:  # SPDK's tools send none unless told to
            check_nqn(data.host_nqn)
    except ValueError:
        raise _invalid("host_nqn") from None
    if not subsystem.admits(data.host_nqn):
        raise Refusal(Status.CONNECT_INVALID_HOST, result_blaming("host_nqn"))
    queue, server = task.queue, task.queue.server
    number = subsystem.controller_ids.claim(server.catalog.limits.first_controller_id, queue.link)
    if number is None or (subsystem.nqn, number) in server.controllers:
        raise Refusal(Status.CONNECT_CONTROLLER_BUSY)
    controller = Controller(queue, subsystem, number, data, keep_alive_ms)
    server.controllers[subsystem.nqn, number] = controller
    return controller


def _join_controller(task: Task, data: ConnectData) -> Controller:
    queue = task.queue
    controller = queue.server.controllers.get((data.subsystem_nqn, data.controller_id))
    if controller is None or not controller.alive or controller.port is not queue.port:
        raise _invalid("controller_id")
    for field in ("host_nqn", "host_id"):
        if getattr(data, field) != getattr(controller.host, field):
            raise _invalid(field)
    if controller.is_discovery or not controller.status.ready or controller.admin_queue.locked:
        raise _invalid("queue_id")
    if queue.id > unpack_queue_count(controller.features[Feature.NUMBER_OF_QUEUES]):
        raise _invalid("queue_id")
    if controller.has_queue(queue.id):
        raise Refusal(Status.COMMAND_SEQUENCE_ERROR)
    controller.io_queues[queue.id] = queue
    return controller
