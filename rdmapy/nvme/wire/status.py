"""The statuses that a command can complete with."""

from __future__ import annotations

from rdmapy._base.enums import OpenIntEnum
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.opcodes import AdminOpcode, FabricsType

_ACRONYMS = ("ana", "cmb", "fdp", "pmr", "prp", "zrwa")


class Status(OpenIntEnum):
    """A status code type (bits 10:8) and status code (bits 7:0), such as 0x182.

    0x180 to 0x183 mean one thing for a Fabrics command and another for an I/O command. Both
    names exist and compare equal; `for_opcode` picks the one to show.
    """

    # Generic
    SUCCESS = 0x000
    INVALID_OPCODE = 0x001
    INVALID_FIELD = 0x002
    COMMAND_ID_CONFLICT = 0x003
    DATA_TRANSFER_ERROR = 0x004
    ABORTED_BY_POWER_LOSS = 0x005
    INTERNAL_ERROR = 0x006
    ABORT_REQUESTED = 0x007
    ABORTED_BY_SQ_DELETION = 0x008
    FAILED_FUSED_COMMAND = 0x009
    MISSING_FUSED_COMMAND = 0x00A
    INVALID_NAMESPACE = 0x00B
    COMMAND_SEQUENCE_ERROR = 0x00C
    INVALID_SGL_SEGMENT = 0x00D
    INVALID_SGL_COUNT = 0x00E
    INVALID_SGL_LENGTH = 0x00F
    INVALID_METADATA_SGL_LENGTH = 0x010
    INVALID_SGL_TYPE = 0x011
    INVALID_USE_OF_CMB = 0x012
    INVALID_PRP_OFFSET = 0x013
    ATOMIC_WRITE_UNIT_EXCEEDED = 0x014
    OPERATION_DENIED = 0x015
    INVALID_SGL_OFFSET = 0x016
    INCONSISTENT_HOST_ID_FORMAT = 0x018
    KEEP_ALIVE_EXPIRED = 0x019
    INVALID_KEEP_ALIVE_TIMEOUT = 0x01A
    ABORTED_BY_PREEMPT = 0x01B
    SANITIZE_FAILED = 0x01C
    SANITIZE_IN_PROGRESS = 0x01D
    INVALID_SGL_GRANULARITY = 0x01E
    NOT_SUPPORTED_FOR_QUEUE_IN_CMB = 0x01F
    NAMESPACE_WRITE_PROTECTED = 0x020
    COMMAND_INTERRUPTED = 0x021
    TRANSIENT_TRANSPORT_ERROR = 0x022
    PROHIBITED_BY_LOCKDOWN = 0x023
    MEDIA_NOT_READY = 0x024
    FDP_DISABLED = 0x029
    INVALID_PLACEMENT_HANDLE_LIST = 0x02A
    LBA_OUT_OF_RANGE = 0x080
    CAPACITY_EXCEEDED = 0x081
    NAMESPACE_NOT_READY = 0x082
    RESERVATION_CONFLICT = 0x083
    FORMAT_IN_PROGRESS = 0x084
    INVALID_VALUE_SIZE = 0x085
    INVALID_KEY_SIZE = 0x086
    KEY_DOES_NOT_EXIST = 0x087
    UNRECOVERED_ERROR = 0x088
    KEY_EXISTS = 0x089

    # Specific to an admin command
    INVALID_CQ = 0x100
    INVALID_QUEUE_ID = 0x101
    INVALID_QUEUE_SIZE = 0x102
    ABORT_LIMIT_EXCEEDED = 0x103
    ASYNC_EVENT_LIMIT_EXCEEDED = 0x105
    INVALID_FIRMWARE_SLOT = 0x106
    INVALID_FIRMWARE_IMAGE = 0x107
    INVALID_INTERRUPT_VECTOR = 0x108
    INVALID_LOG_PAGE = 0x109
    INVALID_FORMAT = 0x10A
    FIRMWARE_NEEDS_CONVENTIONAL_RESET = 0x10B
    INVALID_QUEUE_DELETION = 0x10C
    FEATURE_NOT_SAVEABLE = 0x10D
    FEATURE_NOT_CHANGEABLE = 0x10E
    FEATURE_NOT_NAMESPACE_SPECIFIC = 0x10F
    FIRMWARE_NEEDS_SUBSYSTEM_RESET = 0x110
    FIRMWARE_NEEDS_CONTROLLER_RESET = 0x111
    FIRMWARE_NEEDS_MORE_TIME = 0x112
    FIRMWARE_ACTIVATION_PROHIBITED = 0x113
    OVERLAPPING_RANGE = 0x114
    INSUFFICIENT_NAMESPACE_CAPACITY = 0x115
    NAMESPACE_ID_UNAVAILABLE = 0x116
    NAMESPACE_ALREADY_ATTACHED = 0x118
    NAMESPACE_IS_PRIVATE = 0x119
    NAMESPACE_NOT_ATTACHED = 0x11A
    THIN_PROVISIONING_NOT_SUPPORTED = 0x11B
    INVALID_CONTROLLER_LIST = 0x11C
    SELF_TEST_IN_PROGRESS = 0x11D
    BOOT_PARTITION_WRITE_PROHIBITED = 0x11E
    INVALID_CONTROLLER_ID = 0x11F
    INVALID_SECONDARY_CONTROLLER_STATE = 0x120
    INVALID_CONTROLLER_RESOURCE_COUNT = 0x121
    INVALID_RESOURCE_ID = 0x122
    SANITIZE_PROHIBITED_BY_PMR = 0x123
    INVALID_ANA_GROUP_ID = 0x124
    ANA_ATTACH_FAILED = 0x125
    INSUFFICIENT_CAPACITY = 0x126
    ATTACHMENT_LIMIT_EXCEEDED = 0x127
    PROHIBITION_NOT_SUPPORTED = 0x128
    COMMAND_SET_NOT_SUPPORTED = 0x129
    COMMAND_SET_NOT_ENABLED = 0x12A
    COMMAND_SET_COMBINATION_REJECTED = 0x12B
    INVALID_COMMAND_SET = 0x12C
    IDENTIFIER_UNAVAILABLE = 0x12D

    # Specific to a Fabrics command
    CONNECT_INCOMPATIBLE_FORMAT = 0x180
    CONNECT_CONTROLLER_BUSY = 0x181
    CONNECT_INVALID_PARAMETERS = 0x182
    CONNECT_RESTART_DISCOVERY = 0x183
    CONNECT_INVALID_HOST = 0x184
    INVALID_QUEUE_TYPE = 0x185
    DISCOVER_RESTART = 0x190
    AUTHENTICATION_REQUIRED = 0x191

    # Specific to an I/O command: aliases of the numbers above
    CONFLICTING_ATTRIBUTES = 0x180
    INVALID_PROTECTION_INFORMATION = 0x181
    WRITE_TO_READ_ONLY_RANGE = 0x182
    COMMAND_SIZE_LIMIT_EXCEEDED = 0x183

    # Specific to a command for a zoned namespace
    INVALID_ZONE_OPERATION = 0x1B6
    ZRWA_RESOURCES_UNAVAILABLE = 0x1B7
    ZONE_BOUNDARY_ERROR = 0x1B8
    ZONE_IS_FULL = 0x1B9
    ZONE_IS_READ_ONLY = 0x1BA
    ZONE_IS_OFFLINE = 0x1BB
    ZONE_INVALID_WRITE = 0x1BC
    TOO_MANY_ACTIVE_ZONES = 0x1BD
    TOO_MANY_OPEN_ZONES = 0x1BE
    INVALID_ZONE_STATE_TRANSITION = 0x1BF

    # Media and data integrity
    WRITE_FAULT = 0x280
    UNRECOVERED_READ_ERROR = 0x281
    GUARD_CHECK_ERROR = 0x282
    APPLICATION_TAG_CHECK_ERROR = 0x283
    REFERENCE_TAG_CHECK_ERROR = 0x284
    COMPARE_FAILURE = 0x285
    ACCESS_DENIED = 0x286
    DEALLOCATED_OR_UNWRITTEN_BLOCK = 0x287
    STORAGE_TAG_CHECK_ERROR = 0x288

    # Path
    INTERNAL_PATH_ERROR = 0x300
    ANA_PERSISTENT_LOSS = 0x301
    ANA_INACCESSIBLE = 0x302
    ANA_TRANSITION = 0x303
    CONTROLLER_PATH_ERROR = 0x360
    HOST_PATH_ERROR = 0x370
    ABORTED_BY_HOST = 0x371

    @property
    def type(self) -> int:
        """SCT: 0 generic, 1 command specific, 2 media, 3 path, 7 vendor specific."""
        return self >> 8

    @property
    def code(self) -> int:
        """SC: the status within its type."""
        return self & 0xFF

    @property
    def text(self) -> str:
        """The name as words for a message, such as "LBA out of range"."""
        if self.name.startswith("UNKNOWN_"):
            return "vendor-specific status" if self.type == 7 or self.code >= 0xC0 else "unknown"
        words = super().text.split()
        return " ".join(w.upper() if w in _ACRONYMS else w for w in words)

    def for_opcode(self, opcode: int) -> Status:
        """The same number, with the name that it has in answer to this opcode."""
        # The Fabrics statuses from 0x190 on also answer ordinary commands.
        if opcode == AdminOpcode.FABRICS or not 0x180 <= self < 0x190:
            return Status(int(self))
        return _renamed(self, _IO_NAMES.get(self, f"UNKNOWN_{int(self)}"))

    def __repr__(self) -> str:
        return f"<Status.{self.name}: {int(self):#05x}>"


_IO_NAMES = {
    int(status): name for name, status in Status.__members__.items() if name != status.name
}


def answer_to(command: Command, number: int) -> Status:
    """The status with the name that it has for `command`. SPDK gives 0x182 for a property too."""
    status = Status(number).for_opcode(command.opcode)
    if command.fabrics_type in (None, FabricsType.CONNECT) or "CONNECT_" not in status.name:
        return status
    return _renamed(status, status.name.removeprefix("CONNECT_"))


def _renamed(status: Status, name: str) -> Status:
    renamed = int.__new__(Status, status)
    vars(renamed).update(_name_=name, _value_=int(status))
    return renamed
