"""The error log and the SMART log."""

from __future__ import annotations

from rdmapy._base.records import enumerated, flag, uint
from rdmapy.errors import FormatError
from rdmapy.nvme.wire.snapshot import Snapshot
from rdmapy.nvme.wire.status import Status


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
