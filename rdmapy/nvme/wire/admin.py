"""Admin commands: a builder for the host beside a parser for the target."""

from __future__ import annotations

from typing import NamedTuple

from rdmapy._base.enums import OpenIntEnum
from rdmapy._base.records import enumerated, uint
from rdmapy.nvme.wire.command import Command, checked
from rdmapy.nvme.wire.opcodes import ALL_NAMESPACES, AdminOpcode, Feature, IdentifyType, LogPage
from rdmapy.nvme.wire.snapshot import Register

# Bits of OAES in Identify Controller, and of the asynchronous event configuration feature.
NAMESPACE_CHANGE_NOTICES = 1 << 8
FIRMWARE_ACTIVATION_NOTICES = 1 << 9
ANA_CHANGE_NOTICES = 1 << 11
DISCOVERY_CHANGE_NOTICES = 1 << 31
# Of that feature too, and of the critical warnings in the SMART log.
TEMPERATURE_WARNING = 1 << 1

_DWORD = 0xFFFF_FFFF
_RETAIN_EVENT = 1 << 15
_SAVE = 1 << 31


class IdentifyRequest(NamedTuple):
    kind: IdentifyType
    nsid: int
    controller_id: int
    command_set: int


def identify(kind: int, *, nsid: int = 0, controller_id: int = 0, command_set: int = 0) -> Command:
    """Identify, which returns 4096 bytes. A namespace list starts after `nsid`."""
    return Command(
        opcode=AdminOpcode.IDENTIFY,
        nsid=checked("nsid", nsid, 0, _DWORD),
        cdw10=checked("controller_id", controller_id, 0, 0xFFFF) << 16
        | checked("kind", kind, 0, 0xFF),
        cdw11=checked("command_set", command_set, 0, 0xFF) << 24,
    )


def parse_identify(command: Command) -> IdentifyRequest:
    """What an Identify asks for."""
    kind = IdentifyType(command.cdw10 & 0xFF)
    return IdentifyRequest(kind, command.nsid, command.cdw10 >> 16, command.cdw11 >> 24)


class LogRequest(NamedTuple):
    """`length` may be up to 16 GiB: compare it with the SGL and the transfer limit before use."""

    page: LogPage
    length: int
    offset: int
    nsid: int
    retain_event: bool
    specific: int


def get_log_page(
    page: int,
    length: int,
    *,
    offset: int = 0,
    nsid: int | None = None,
    retain_event: bool = False,
    specific: int = 0,
) -> Command:
    """Get Log Page, for `length` bytes from byte `offset`.

    `nsid` defaults to all namespaces, or to none for the discovery log. Reading a log re-arms
    its asynchronous event unless `retain_event` is set.
    """
    length = checked("length", length, 4, 4 << 32)
    offset = checked("offset", offset, 0, (1 << 64) - 1)
    if length % 4 or offset % 4:
        raise ValueError(f"a log's length and offset are multiples of 4, not {length} and {offset}")
    if nsid is None:
        nsid = 0 if page == LogPage.DISCOVERY else ALL_NAMESPACES
    dwords = length // 4 - 1
    return Command(
        opcode=AdminOpcode.GET_LOG_PAGE,
        nsid=checked("nsid", nsid, 0, _DWORD),
        cdw10=(dwords & 0xFFFF) << 16
        | (_RETAIN_EVENT if retain_event else 0)
        | checked("specific", specific, 0, 0x7F) << 8
        | checked("page", page, 0, 0xFF),
        cdw11=dwords >> 16,
        cdw12=offset & _DWORD,
        cdw13=offset >> 32,
    )


def parse_log_page(command: Command) -> LogRequest:
    """What a Get Log Page asks for, in bytes."""
    return LogRequest(
        page=LogPage(command.cdw10 & 0xFF),
        length=4 * (((command.cdw11 & 0xFFFF) << 16 | command.cdw10 >> 16) + 1),
        offset=command.cdw13 << 32 | command.cdw12,
        nsid=command.nsid,
        retain_event=bool(command.cdw10 & _RETAIN_EVENT),
        specific=command.cdw10 >> 8 & 0x7F,
    )


class FeatureRequest(NamedTuple):
    """`select` belongs to Get Features, and `save` to Set Features."""

    feature: Feature
    value: int
    nsid: int
    select: int
    save: bool


def get_features(feature: int, *, nsid: int = 0, select: int = 0, value: int = 0) -> Command:
    """Get Features. `select` is 0 current, 1 default, 2 saved or 3 capabilities.

    `value` is dword 11, by which a few features are told which setting to report.
    """
    return Command(
        opcode=AdminOpcode.GET_FEATURES,
        nsid=checked("nsid", nsid, 0, _DWORD),
        cdw10=checked("select", select, 0, 7) << 8 | checked("feature", feature, 0, 0xFF),
        cdw11=checked("value", value, 0, _DWORD),
    )


def set_features(feature: int, value: int, *, nsid: int = 0, save: bool = False) -> Command:
    """Set Features, with `value` as dword 11."""
    return Command(
        opcode=AdminOpcode.SET_FEATURES,
        nsid=checked("nsid", nsid, 0, _DWORD),
        cdw10=(_SAVE if save else 0) | checked("feature", feature, 0, 0xFF),
        cdw11=checked("value", value, 0, _DWORD),
    )


def parse_features(command: Command) -> FeatureRequest:
    """What a Get Features or Set Features asks for."""
    return FeatureRequest(
        feature=Feature(command.cdw10 & 0xFF),
        value=command.cdw11,
        nsid=command.nsid,
        select=command.cdw10 >> 8 & 7,
        save=bool(command.cdw10 & _SAVE),
    )


def pack_queue_count(io_queues: int) -> int:
    """The value of the Number of Queues feature that asks for, or grants, `io_queues`."""
    return (checked("io_queues", io_queues, 1, 0xFFFF) - 1) * 0x1_0001


def unpack_queue_count(value: int) -> int:
    """The I/O queues in such a value: each needs both a submission and a completion queue."""
    return min(value & 0xFFFF, value >> 16 & 0xFFFF) + 1


def abort(queue_id: int, command_id: int) -> Command:
    """Abort. Bit 0 of its result is set if the command was *not* aborted."""
    return Command(
        opcode=AdminOpcode.ABORT,
        cdw10=checked("command_id", command_id, 0, 0xFFFF) << 16
        | checked("queue_id", queue_id, 0, 0xFFFF),
    )


def parse_abort(command: Command) -> tuple[int, int]:
    """The queue id and the command id that an Abort names."""
    return command.cdw10 & 0xFFFF, command.cdw10 >> 16


def keep_alive() -> Command:
    """Keep Alive."""
    return Command(opcode=AdminOpcode.KEEP_ALIVE)


def async_event_request() -> Command:
    """Asynchronous Event Request, which stays outstanding until there is an `AsyncEvent`."""
    return Command(opcode=AdminOpcode.ASYNC_EVENT_REQUEST)


class EventKind(OpenIntEnum):
    """What an `AsyncEvent` reports: its type (bits 10:8) and its information (bits 7:0)."""

    INVALID_DOORBELL = 0x000
    INVALID_DOORBELL_VALUE = 0x001
    DIAGNOSTIC_FAILURE = 0x002
    PERSISTENT_INTERNAL_ERROR = 0x003
    TRANSIENT_INTERNAL_ERROR = 0x004
    FIRMWARE_LOAD_ERROR = 0x005
    RELIABILITY_DEGRADED = 0x100
    TEMPERATURE_CROSSED = 0x101
    SPARE_BELOW_THRESHOLD = 0x102
    NAMESPACES_CHANGED = 0x200
    FIRMWARE_ACTIVATION_STARTING = 0x201
    TELEMETRY_CHANGED = 0x202
    ANA_CHANGED = 0x203
    DISCOVERY_CHANGED = 0x2F0
    RESERVATION_NOTIFICATION = 0x600
    SANITIZE_COMPLETED = 0x601


class AsyncEvent(Register, size=4):
    """Something that a controller reports unasked.

    Attributes:
        type: 0 error, 1 health, 2 notice, 3 immediate, 6 I/O command set, 7 vendor specific.
        information: which event of that type. Notice 0 is a changed namespace, and notice 0xF0
            a changed discovery log.
        log_page: the log that tells more. No event of this type follows until it has been read.
    """

    type: int = uint(0, 1, bits=(2, 0))
    information: int = uint(1, 1)
    log_page: LogPage = enumerated(LogPage, 2, 1)

    @property
    def kind(self) -> EventKind:
        """`type` and `information` together, by name."""
        return EventKind(self.type << 8 | self.information)


def event_of(kind: EventKind, log_page: LogPage) -> AsyncEvent:
    return AsyncEvent(type=kind >> 8, information=kind & 0xFF, log_page=log_page)


TEMPERATURE_CROSSED = event_of(EventKind.TEMPERATURE_CROSSED, LogPage.SMART)
NAMESPACES_CHANGED = event_of(EventKind.NAMESPACES_CHANGED, LogPage.CHANGED_NAMESPACES)
ANA_CHANGED = event_of(EventKind.ANA_CHANGED, LogPage.ANA)
DISCOVERY_CHANGED = event_of(EventKind.DISCOVERY_CHANGED, LogPage.DISCOVERY)
RESERVATION_NOTIFIED = event_of(
    EventKind.RESERVATION_NOTIFICATION, LogPage.RESERVATION_NOTIFICATION
)
