"""ANA, reservations and the logs that go with them, against bytes laid out by hand."""

import struct
import uuid

import pytest

from rdmapy import nvme
from rdmapy.errors import FormatError
from rdmapy.nvme.wire import management, namespaces, nvm, reservations


def test_an_ana_log_has_groups_of_varying_length():
    data = struct.pack("<QH6x IIQB15x II IIQB15x", 5, 2, 1, 2, 3, 1, 7, 8, 9, 0, 4, 0xF)
    log = nvme.ANALog.unpack(data + bytes(40))
    assert log.groups == (
        nvme.ANAGroup(group_id=1, state=nvme.ANAState.OPTIMIZED, nsids=(7, 8), change_count=3),
        nvme.ANAGroup(group_id=9, state=nvme.ANAState.CHANGE, change_count=4),
    )
    assert log.pack() == data
    for length in range(len(data)):
        with pytest.raises(FormatError):
            nvme.ANALog.unpack(data[:length])


def test_a_reservation_command_carries_its_action_type_and_keys():
    request = reservations.ReservationRequest(
        reservations.AcquireAction.PREEMPT_AND_ABORT, 1, 2, nvme.ReservationType.EXCLUSIVE_ACCESS
    )
    command, data = reservations.build(3, request)
    assert (command.opcode, command.cdw10, data) == (0x11, 0x202, struct.pack("<QQ", 1, 2))
    assert reservations.parse(command, data) == request
    request = reservations.ReservationRequest(
        reservations.RegisterAction.REPLACE, ignore_key=True, persist=True
    )
    assert reservations.build(3, request)[0].cdw10 == 0xC000_000A
    assert reservations.parse(*reservations.build(3, request)) == request


def test_a_reservation_report_lists_its_registrants():
    host = uuid.uuid4()
    data = struct.pack("<IBHxxB54x HB5xQ16s32x", 4, 3, 1, 1, 12, 1, 0xA, host.bytes)
    report = nvme.ReservationReport.unpack(data)
    assert report.registrants == (
        nvme.Registrant(host_id=host, key=0xA, holds=True, controller_id=12),
    )
    assert (report.generation, report.type, report.persists, report.pack()) == (4, 3, True, data)
    with pytest.raises(FormatError, match="needs 128 bytes"):
        nvme.ReservationReport.unpack(data[:-1])


def test_a_copy_counts_ranges_and_blocks_from_zero():
    command, data = nvm.copy(1, [(5, 1), (1 << 40, 8)], 99)
    assert (command.opcode, command.lba, command.cdw12) == (0x19, 99, 1)
    assert data == struct.pack("<8xQH14x 8xQH14x", 5, 0, 1 << 40, 7)
    assert nvm.parse_copy(command, data) == [(5, 1), (1 << 40, 8)]


def test_a_format_index_is_split_between_two_fields():
    assert management.format_nvm(1, 0x25, 3, True, 2).cdw10 == 0b10_010_1_011_1_0101
    data = management.create(99, 0x25, 1, False, True)[1]
    assert (data[:16], data[26], data[29:31]) == (struct.pack("<QQ", 99, 99), 0x55, b"\1\1")


def test_controllers_are_listed_once_and_in_order():
    command, data = management.attachment(4, [9, 2, 9], detach=True)
    assert (command.cdw10, data) == (1, struct.pack("<3H4090x", 2, 2, 9))


def test_the_effects_log_lists_only_supported_commands():
    data = bytearray(4096)
    struct.pack_into("<I", data, 4 * 0x80, 0x2_0007)
    struct.pack_into("<I", data, 1024 + 4 * 2, 1)
    log = nvme.EffectsLog.unpack(data)
    formats = nvme.CommandEffects(changes_blocks=True, changes_namespace=True, exclusion=2)
    assert log.admin == {nvme.AdminOpcode.FORMAT_NVM: formats}
    assert (list(log.io), log.pack()) == ([nvme.IOOpcode.READ], data)


def test_the_firmware_log_names_each_slot():
    data = (b"\x31" + bytes(7) + b"1.0     " + bytes(8) + b"2.0-beta").ljust(512, b"\0")
    log = nvme.FirmwareLog.unpack(data)
    assert (log.active_slot, log.next_slot, log.revisions[:3]) == (1, 3, ("1.0", "", "2.0-beta"))
    assert log.pack() == data


def test_too_many_changed_namespaces_are_not_listed():
    pack, unpack = namespaces.pack_changed_namespaces, namespaces.unpack_changed_namespaces
    assert unpack(pack([9, 2])) == [2, 9]
    assert unpack(pack(range(1, 1026))) is None


def test_an_event_has_a_name():
    assert nvme.AsyncEvent.from_int(0x0C_03_02).kind is nvme.EventKind.ANA_CHANGED
