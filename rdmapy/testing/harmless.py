"""Which commands can neither change a target's data nor reach its other hosts."""

from __future__ import annotations

from rdmapy.nvme.wire.admin import parse_features
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.opcodes import AdminOpcode, FabricsType, Feature, IOOpcode, command_name
from rdmapy.nvme.wire.properties import Property, parse_property

_IO = {
    IOOpcode.READ, IOOpcode.FLUSH, IOOpcode.COMPARE, IOOpcode.VERIFY, IOOpcode.RESERVATION_REPORT,
}  # fmt: skip
_ADMIN = {
    AdminOpcode.IDENTIFY, AdminOpcode.GET_LOG_PAGE, AdminOpcode.GET_FEATURES, AdminOpcode.ABORT,
    AdminOpcode.ASYNC_EVENT_REQUEST, AdminOpcode.KEEP_ALIVE, AdminOpcode.GET_LBA_STATUS,
}  # fmt: skip
_FABRICS = {
    FabricsType.CONNECT, FabricsType.DISCONNECT, FabricsType.PROPERTY_GET,
    FabricsType.AUTHENTICATION_SEND, FabricsType.AUTHENTICATION_RECEIVE,
}  # fmt: skip
# These belong to the host's own controller, and end with it.
_FEATURES = {
    Feature.ARBITRATION, Feature.TEMPERATURE_THRESHOLD, Feature.NUMBER_OF_QUEUES,
    Feature.INTERRUPT_COALESCING, Feature.INTERRUPT_VECTOR_CONFIGURATION, Feature.WRITE_ATOMICITY,
    Feature.ASYNC_EVENT_CONFIGURATION, Feature.KEEP_ALIVE_TIMER, Feature.HOST_BEHAVIOR,
    Feature.HOST_IDENTIFIER, Feature.RESERVATION_NOTIFICATION_MASK,
}  # fmt: skip
_SUBSYSTEM_SHUTDOWN = 0x64
_HARMFUL_PROPERTIES = {
    "NVM Subsystem Reset": range(Property.SUBSYSTEM_RESET, Property.SUBSYSTEM_RESET + 4),
    "NVM Subsystem Shutdown": range(_SUBSYSTEM_SHUTDOWN, _SUBSYSTEM_SHUTDOWN + 4),
    "A vendor-specific property": range(0x1300, 1 << 32),
}


def name_if_harmful(command: Command, *, admin: bool) -> str | None:
    """What to call `command`, unless it is known to be harmless."""
    if command.opcode == AdminOpcode.FABRICS:
        if command.fabrics_type == FabricsType.PROPERTY_SET:
            return _harmful_property(command)
        harmless = command.fabrics_type in _FABRICS
    elif admin and command.opcode == AdminOpcode.SET_FEATURES:
        asked = parse_features(command)
        if asked.feature in _FEATURES and not asked.save:
            return None
        return f"{'Saving' if asked.save else 'Setting'} feature {int(asked.feature):#04x}"
    else:
        harmless = command.opcode in (_ADMIN if admin else _IO)
    if harmless:
        return None
    return command_name(command.opcode, admin=admin, fabrics_type=command.fabrics_type or 0)


def _harmful_property(command: Command) -> str | None:
    start, size, _ = parse_property(command)
    for name, place in _HARMFUL_PROPERTIES.items():
        if start < place.stop and start + (size or 8) > place.start:
            return name
    return None
