"""The logs of errors, health, firmware slots and command effects."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from rdmapy._base.records import converted, enumerated, flag, uint
from rdmapy.errors import FormatError
from rdmapy.nvme.wire.opcodes import AdminOpcode, IOOpcode
from rdmapy.nvme.wire.snapshot import Register, Snapshot, trimmed
from rdmapy.nvme.wire.status import Status

EFFECTS_LOG_SIZE = 4096

_OPCODES = 256
_FIRMWARE_SLOTS = 7
_REVISION_SIZE = 8


class ErrorLogEntry(Snapshot, size=64):
    """A failure that the controller remembers.

    Attributes:
        error_count: numbers the controller's errors from 1; 0 marks an unused entry.
        queue_id: 0xFFFF, like `command_id`, if no single command was at fault.
        error_byte: where in the command the fault was, with `error_bit`; 0xFF if nowhere.
    """

    error_count: int = uint(0, 8)
    queue_id: int = uint(8, 2)
    command_id: int = uint(10, 2)
    status: Status = enumerated(Status, 12, 2, bits=(11, 1))
    more: bool = flag(13, bit=6)
    do_not_retry: bool = flag(13, bit=7)
    error_byte: int = uint(14, 1)
    error_bit: int = uint(15, 1, bits=(2, 0))
    lba: int = uint(16, 8)
    nsid: int = uint(24, 4)
    transport: int = uint(29, 1)
    command_specific: int = uint(32, 8)


def unpack_error_log(data: bytes | bytearray | memoryview) -> list[ErrorLogEntry]:
    """The entries in use, in the controller's order, which should be newest first."""
    size = ErrorLogEntry.SIZE
    if len(data) % size:
        raise FormatError(f"{len(data)} bytes are not a whole number of error log entries")
    entries = (ErrorLogEntry.unpack(data[at : at + size]) for at in range(0, len(data), size))
    return [entry for entry in entries if entry.error_count]


class SmartLog(Snapshot, size=512):
    """A controller's health and lifetime counters.

    Attributes:
        critical_warning: bit 0 spare low, 1 temperature, 2 unreliable, 3 read-only, 4 no backup.
        available_spare: a percentage, as is `spare_threshold`.
        data_units_read: in units of 512,000 bytes, rounded up, as is `data_units_written`.
    """

    critical_warning: int = uint(0, 1)
    temperature_kelvin: int = uint(1, 2)
    available_spare: int = uint(3, 1)
    spare_threshold: int = uint(4, 1)
    percentage_used: int = uint(5, 1)
    data_units_read: int = uint(32, 16)
    data_units_written: int = uint(48, 16)
    read_commands: int = uint(64, 16)
    write_commands: int = uint(80, 16)
    busy_minutes: int = uint(96, 16)
    power_cycles: int = uint(112, 16)
    power_on_hours: int = uint(128, 16)
    unsafe_shutdowns: int = uint(144, 16)
    media_errors: int = uint(160, 16)
    error_log_entries: int = uint(176, 16)
    warning_temperature_minutes: int = uint(192, 4)
    critical_temperature_minutes: int = uint(196, 4)


def _unpack_revisions(data: bytes) -> tuple[str, ...]:
    starts = range(0, len(data), _REVISION_SIZE)
    return tuple(trimmed(data[start : start + _REVISION_SIZE]) for start in starts)


def _pack_revisions(revisions: tuple[str, ...]) -> bytes:
    packed = [str.encode(each) for each in revisions]
    if any(len(each) > _REVISION_SIZE for each in packed):
        raise ValueError(f"a revision has at most {_REVISION_SIZE} bytes")
    return b"".join(each.ljust(_REVISION_SIZE, b" " if each else b"\0") for each in packed)


class FirmwareLog(Snapshot, size=512):
    """The firmware in each of a controller's slots, which are numbered from 1.

    Attributes:
        next_slot: the one that the next reset activates, or 0 if that is not stated.
        revisions: of slots 1 to 7, with "" for one that is empty.
    """

    active_slot: int = uint(0, 1, bits=(2, 0))
    next_slot: int = uint(0, 1, bits=(6, 4))
    revisions: tuple[str, ...] = converted(
        8,
        _FIRMWARE_SLOTS * _REVISION_SIZE,
        decode=_unpack_revisions,
        encode=_pack_revisions,
        default=("",) * _FIRMWARE_SLOTS,
    )


class CommandEffects(Register, size=4):
    """What a command may change.

    Attributes:
        changes_namespace: the capabilities of one, such as its size or format.
        changes_inventory: which namespaces there are, or the capabilities of several.
        exclusion: 1 if nothing else may be in flight for its namespace, 2 for any namespace.
    """

    supported: bool = flag(0, bit=0, default=True)
    changes_blocks: bool = flag(0, bit=1)
    changes_namespace: bool = flag(0, bit=2)
    changes_inventory: bool = flag(0, bit=3)
    changes_controller: bool = flag(0, bit=4)
    exclusion: int = uint(2, 1, bits=(2, 0))


@dataclasses.dataclass(frozen=True, kw_only=True)
class EffectsLog:
    """The commands that a controller supports, by opcode, each with its effects."""

    admin: Mapping[int, CommandEffects]
    io: Mapping[int, CommandEffects]

    def pack(self) -> bytes:
        """The 4096 bytes of the wire form."""
        entries = (
            table[opcode].pack() if opcode in table else bytes(CommandEffects.SIZE)
            for table in (self.admin, self.io)
            for opcode in range(_OPCODES)
        )
        return b"".join(entries).ljust(EFFECTS_LOG_SIZE, b"\0")

    @classmethod
    def unpack(cls, data: bytes | bytearray | memoryview) -> EffectsLog:
        """Read the wire form.

        Raises:
            FormatError: there are too few bytes.
        """
        view, size = memoryview(data), CommandEffects.SIZE
        entries = [CommandEffects.unpack(view[index * size :]) for index in range(2 * _OPCODES)]
        return cls(
            admin={AdminOpcode(n): e for n, e in enumerate(entries[:_OPCODES]) if e.supported},
            io={IOOpcode(n): e for n, e in enumerate(entries[_OPCODES:]) if e.supported},
        )
