import struct

import pytest

from rdmapy.errors import FormatError
from rdmapy.nvme.wire.logs import ErrorLogEntry, SmartLog, unpack_error_log


def test_the_error_log_lists_only_entries_in_use():
    entry = struct.pack("<QHHHHQI36x", 3, 1, 9, 0x4080 << 1, 0x0228, 1 << 33, 2)
    assert unpack_error_log(bytes(64) + entry + bytes(64)) == [
        ErrorLogEntry(
            error_count=3,
            queue_id=1,
            command_id=9,
            status=0x080,
            do_not_retry=True,
            error_byte=40,
            error_bit=2,
            lba=1 << 33,
            nsid=2,
        )
    ]


def test_part_of_an_entry_is_refused():
    with pytest.raises(FormatError, match="whole number"):
        unpack_error_log(bytes(65))


def test_smart_counters_are_128_bits_wide():
    counters = b"".join((number << 100).to_bytes(16, "little") for number in range(1, 11))
    log = SmartLog.unpack(struct.pack("<BHBBB26x", 1, 300, 99, 10, 2) + counters + bytes(320))
    assert (log.temperature_kelvin, log.available_spare, log.percentage_used) == (300, 99, 2)
    assert (log.data_units_read, log.write_commands) == (1 << 100, 4 << 100)
    assert log.error_log_entries == 10 << 100
