"""Reservations: their commands, with a builder beside each parser, their report and their log."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple
from uuid import UUID

from rdmapy._base.enums import OpenIntEnum
from rdmapy._base.records import Record, enumerated, flag, octets, uint
from rdmapy.errors import FormatError
from rdmapy.nvme.wire.command import Command, checked
from rdmapy.nvme.wire.opcodes import IOOpcode
from rdmapy.nvme.wire.snapshot import Snapshot

# Bits of RESCAP in Identify Namespace.
RESCAP_PERSISTS = 1 << 0
RESCAP_ALL_TYPES = 0b111_1110
RESCAP_IGNORES_KEY = 1 << 7
# Of the reservation persistence feature. In the notification mask, bit N silences notice N.
PERSISTS = 1 << 0

NO_CONTROLLER = 0xFFFF
"""In a report, the controller of a registered host that is not connected."""

_KEY_SIZE = 8
_LAST_KEY = (1 << 64) - 1
_DWORD = 0xFFFF_FFFF
_EXTENDED = 1 << 0
_IGNORE_KEY = 1 << 3
_PERSISTENCE_CODES = {None: 0b00, False: 0b10, True: 0b11}


class ReservationType(OpenIntEnum):
    """Whom a reservation keeps out, and from what.

    `WRITE_EXCLUSIVE` keeps other hosts from writing, and `EXCLUSIVE_ACCESS` from reading too.
    `REGISTRANTS_ONLY` lets in every registered host. So does `ALL_REGISTRANTS`, where each of
    them also holds the reservation.
    """

    WRITE_EXCLUSIVE = 1
    EXCLUSIVE_ACCESS = 2
    WRITE_EXCLUSIVE_REGISTRANTS_ONLY = 3
    EXCLUSIVE_ACCESS_REGISTRANTS_ONLY = 4
    WRITE_EXCLUSIVE_ALL_REGISTRANTS = 5
    EXCLUSIVE_ACCESS_ALL_REGISTRANTS = 6


class RegisterAction(OpenIntEnum):
    REGISTER = 0
    UNREGISTER = 1
    REPLACE = 2


class AcquireAction(OpenIntEnum):
    ACQUIRE = 0
    PREEMPT = 1
    PREEMPT_AND_ABORT = 2


class ReleaseAction(OpenIntEnum):
    RELEASE = 0
    CLEAR = 1


ACTIONS: dict[int, type[OpenIntEnum]] = {
    IOOpcode.RESERVATION_REGISTER: RegisterAction,
    IOOpcode.RESERVATION_ACQUIRE: AcquireAction,
    IOOpcode.RESERVATION_RELEASE: ReleaseAction,
}


class _Keys(Record, size=2 * _KEY_SIZE, byte_order="little"):
    key: int = uint(0, _KEY_SIZE)
    other_key: int = uint(_KEY_SIZE, _KEY_SIZE)


class ReservationRequest(NamedTuple):
    """A Reservation Register, Acquire or Release.

    Attributes:
        action: a member of the opcode's enumeration in `ACTIONS`.
        key: the host's current key.
        other_key: the new key of a Register, or the one that an Acquire preempts.
        persist: whether to outlast a loss of power; None leaves that as it is.
    """

    action: OpenIntEnum
    key: int = 0
    other_key: int = 0
    type: ReservationType = ReservationType(0)
    ignore_key: bool = False
    persist: bool | None = None


def build(nsid: int, request: ReservationRequest) -> tuple[Command, bytes]:
    """The command that the type of `request.action` belongs to, and the data to send."""
    opcode = next(opcode for opcode, kind in ACTIONS.items() if isinstance(request.action, kind))
    command = Command(
        opcode=opcode,
        nsid=checked("nsid", nsid, 0, _DWORD),
        cdw10=_PERSISTENCE_CODES[request.persist] << 30
        | checked("type", request.type, 0, 0xFF) << 8
        | (_IGNORE_KEY if request.ignore_key else 0)
        | checked("action", request.action, 0, 7),
    )
    keys = _Keys(
        key=checked("a key", request.key, 0, _LAST_KEY),
        other_key=checked("a key", request.other_key, 0, _LAST_KEY),
    )
    return command, keys.pack()[: keys_length(command)]


def keys_length(command: Command) -> int:
    """The bytes of data that a Reservation Register, Acquire or Release sends."""
    return _KEY_SIZE if command.opcode == IOOpcode.RESERVATION_RELEASE else _Keys.SIZE


def action_of(command: Command) -> OpenIntEnum:
    return ACTIONS[command.opcode](command.cdw10 & 7)


def parse(command: Command, data: bytes | bytearray | memoryview) -> ReservationRequest:
    """What a Reservation Register, Acquire or Release asks for.

    Raises:
        FormatError: `data` is too short for the keys.
    """
    if len(data) < (length := keys_length(command)):
        raise FormatError(f"the reservation keys need {length} bytes, but got {len(data)}")
    keys = _Keys.unpack(bytes(data[:length]).ljust(_Keys.SIZE, b"\0"))
    persistence = command.cdw10 >> 30
    return ReservationRequest(
        action=action_of(command),
        key=keys.key,
        other_key=keys.other_key,
        type=ReservationType(command.cdw10 >> 8 & 0xFF),
        ignore_key=bool(command.cdw10 & _IGNORE_KEY),
        persist=next((v for v, code in _PERSISTENCE_CODES.items() if code == persistence), None),
    )


def report(nsid: int, length: int) -> Command:
    """Reservation Report, in the extended form that a fabric's 128-bit host ids need."""
    return Command(
        opcode=IOOpcode.RESERVATION_REPORT,
        nsid=checked("nsid", nsid, 0, _DWORD),
        cdw10=checked("length", length, 4, 4 << 32) // 4 - 1,
        cdw11=_EXTENDED,
    )


def parse_report(command: Command) -> tuple[int, bool]:
    """The bytes that a Reservation Report asks for, and whether it wants the extended form."""
    return 4 * (command.cdw10 + 1), bool(command.cdw11 & _EXTENDED)


class _ReportHeader(Record, size=64, byte_order="little"):
    generation: int = uint(0, 4)
    type: ReservationType = enumerated(ReservationType, 4, 1)
    registrants: int = uint(5, 2)
    persists: bool = flag(9, bit=0)


class _ReportEntry(Record, size=64, byte_order="little"):
    controller_id: int = uint(0, 2)
    holds: bool = flag(2, bit=0)
    key: int = uint(8, 8)
    host_id: bytes = octets(16, 16)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Registrant:
    """A host that has registered a key.

    Attributes:
        holds: whether it holds the reservation.
        controller_id: its controller, or 0xFFFF if the target names none.
    """

    host_id: UUID
    key: int
    holds: bool = False
    controller_id: int = NO_CONTROLLER


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReservationReport:
    """Who has registered with a namespace, and what is reserved.

    Attributes:
        generation: rises with each registration, preemption and clearing.
        type: of the reservation, or None if there is none.
        persists: whether all this outlasts a loss of power.
    """

    generation: int = 0
    type: ReservationType | None = None
    persists: bool = False
    registrants: tuple[Registrant, ...] = ()

    def pack(self) -> bytes:
        """The extended wire form: 64 bytes, and 64 for each registrant."""
        header = _ReportHeader(
            generation=self.generation,
            type=self.type or ReservationType(0),
            registrants=len(self.registrants),
            persists=self.persists,
        )
        entries = (
            _ReportEntry(
                controller_id=r.controller_id, holds=r.holds, key=r.key, host_id=r.host_id.bytes
            )
            for r in self.registrants
        )
        return header.pack() + b"".join(entry.pack() for entry in entries)

    @classmethod
    def unpack(cls, data: bytes | bytearray | memoryview) -> ReservationReport:
        """Read the extended wire form.

        Raises:
            FormatError: `data` ends before the last registrant does.
        """
        view = memoryview(data)
        header = _ReportHeader.unpack(view)
        if len(view) < (size := report_size(view)):
            raise FormatError(
                f"a report of {header.registrants} registrants needs {size} bytes, but got "
                f"{len(view)}"
            )
        starts = range(_ReportHeader.SIZE, size, _ReportEntry.SIZE)
        return cls(
            generation=header.generation,
            type=header.type or None,
            persists=header.persists,
            registrants=tuple(
                Registrant(
                    host_id=UUID(bytes=e.host_id),
                    key=e.key,
                    holds=e.holds,
                    controller_id=e.controller_id,
                )
                for e in (_ReportEntry.unpack(view[start:]) for start in starts)
            ),
        )


def report_size(data: bytes | bytearray | memoryview) -> int:
    """The bytes in the whole of the report that begins with `data`."""
    return _ReportHeader.SIZE + _ReportHeader.unpack(data).registrants * _ReportEntry.SIZE


class ReservationNotice(OpenIntEnum):
    """What another host has done to this one."""

    NONE = 0
    REGISTRATION_PREEMPTED = 1
    RESERVATION_RELEASED = 2
    RESERVATION_PREEMPTED = 3


class ReservationNotification(Snapshot, size=64):
    """One page of the reservation notification log. Reading it removes it.

    Attributes:
        count: numbers the controller's notifications from 1. A gap shows that some were lost.
        remaining: how many more are waiting, up to 255.
    """

    count: int = uint(0, 8)
    type: ReservationNotice = enumerated(ReservationNotice, 8, 1)
    remaining: int = uint(9, 1)
    nsid: int = uint(12, 4)
