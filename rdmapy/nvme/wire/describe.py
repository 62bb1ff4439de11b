"""Commands and their outcomes in words, for errors and logs."""

from __future__ import annotations

from rdmapy.nvme.wire import admin as admin_commands
from rdmapy.nvme.wire import reservations
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.completion import Completion
from rdmapy.nvme.wire.connect import ConnectCommand, field_at_fault
from rdmapy.nvme.wire.opcodes import AdminOpcode, FabricsType, IOOpcode, command_name
from rdmapy.nvme.wire.properties import parse_property
from rdmapy.nvme.wire.status import Status, answer_to

BLOCK_OPCODES = frozenset({
    IOOpcode.READ, IOOpcode.WRITE, IOOpcode.COMPARE, IOOpcode.VERIFY, IOOpcode.WRITE_ZEROES,
    IOOpcode.WRITE_UNCORRECTABLE,
})  # fmt: skip
"""The I/O opcodes for which `Command.lba` and `Command.blocks` mean something."""

_ON_A_NAMESPACE = (
    AdminOpcode.NAMESPACE_MANAGEMENT, AdminOpcode.NAMESPACE_ATTACHMENT, AdminOpcode.FORMAT_NVM,
)  # fmt: skip


def describe_command(command: Command, *, admin: bool) -> str:
    """Such as "Read (namespace 1, LBA 24, 8 blocks)". `admin` tells which queue it is on."""
    name = command_name(command.opcode, admin=admin, fabrics_type=command.fabrics_type or 0)
    if command.fabrics_type is not None:
        detail = _fabrics_detail(command)
    else:
        detail = _admin_detail(command) if admin else _io_detail(command)
    return f"{name} ({detail})" if detail else name


def describe_status(command: Command, completion: Completion) -> str:
    """Such as "status 0x182 (connect invalid parameters: subsystem_nqn), do not retry"."""
    status = answer_to(command, completion.status)
    field = blamed_field(command, completion)
    words = f"status {int(status):#05x} ({status.text}{f': {field}' if field else ''})"
    return f"{words}, do not retry" if completion.do_not_retry else words


def blamed_field(command: Command, completion: Completion) -> str | None:
    """The field at fault, if `command` is a Connect and its refusal names one."""
    if command.fabrics_type != FabricsType.CONNECT:
        return None
    if completion.status == Status.CONNECT_INVALID_HOST:
        return "host_nqn"  # Linux points at it, and SPDK at nothing
    if completion.status == Status.CONNECT_INVALID_PARAMETERS:
        return field_at_fault(completion.result)
    return None


def _fabrics_detail(command: Command) -> str:
    if command.fabrics_type == FabricsType.CONNECT:
        connect = ConnectCommand.from_command(command)
        return f"queue {connect.queue_id}, depth {connect.sq_size + 1}"
    if command.fabrics_type not in (FabricsType.PROPERTY_GET, FabricsType.PROPERTY_SET):
        return ""
    request = parse_property(command)
    name = _label("offset", request.offset.text, request.offset)
    return (
        f"{name} = {request.value:#x}" if command.fabrics_type == FabricsType.PROPERTY_SET else name
    )


def _admin_detail(command: Command) -> str:
    if command.opcode == AdminOpcode.IDENTIFY:
        kind = admin_commands.parse_identify(command).kind
        name = _label("CNS", kind.text, kind)
        return f"{name}, NSID {command.nsid}" if command.nsid else name
    if command.opcode == AdminOpcode.GET_LOG_PAGE:
        log = admin_commands.parse_log_page(command)
        return f"{_label('log', log.page.text, log.page)}, {log.length} bytes at {log.offset}"
    if command.opcode in (AdminOpcode.GET_FEATURES, AdminOpcode.SET_FEATURES):
        feature = admin_commands.parse_features(command).feature
        name = _label("feature", feature.text, feature)
        return (
            f"{name} = {command.cdw11:#x}" if command.opcode == AdminOpcode.SET_FEATURES else name
        )
    if command.opcode in _ON_A_NAMESPACE and command.nsid:
        return f"namespace {command.nsid}"
    if command.opcode == AdminOpcode.ABORT:
        return "queue {}, command {}".format(*admin_commands.parse_abort(command))
    return ""


def _io_detail(command: Command) -> str:
    if command.opcode in reservations.ACTIONS:
        action = reservations.action_of(command)
        return f"namespace {command.nsid}, {_label('action', action.text, action)}"
    if command.opcode not in BLOCK_OPCODES:
        return f"namespace {command.nsid}"
    blocks = "1 block" if command.blocks == 1 else f"{command.blocks} blocks"
    return f"namespace {command.nsid}, LBA {command.lba}, {blocks}"


def _label(kind: str, text: str, number: int) -> str:
    return f"{kind} {int(number):#04x}" if text.startswith("unknown") else text
