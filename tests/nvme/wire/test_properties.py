import pytest

from rdmapy.nvme.wire.command import Command, fill
from rdmapy.nvme.wire.completion import Completion
from rdmapy.nvme.wire.properties import (
    Capabilities,
    Configuration,
    ControllerStatus,
    Property,
    Version,
    get_property,
    parse_property,
    set_property,
)
from tests.nvme.wire import captured


def test_property_commands_are_built_as_linux_builds_them():
    enable = Configuration(enable=True, command_set=6)
    assert fill(get_property(Property.CAPABILITIES), 1) == captured.GET_CAP
    assert fill(get_property(Property.STATUS), 0x3000) == captured.GET_CSTS
    assert fill(set_property(Property.CONFIGURATION, int(enable)), 0x2001) == captured.SET_CC_ENABLE


def test_a_shutdown_from_linux_is_understood():
    offset, size, value = parse_property(Command.unpack(captured.SET_CC_SHUTDOWN))
    assert (offset, size) == (Property.CONFIGURATION, 4)
    assert Configuration.from_int(value) == Configuration(enable=True, command_set=6, shutdown=1)


def test_the_capabilities_of_linux_come_in_plain_units():
    found = Capabilities.from_int(Completion.unpack(captured.CAP_COMPLETION).result)
    assert (found.max_queue_depth, found.ready_timeout, found.min_page_size) == (128, 7.5, 4096)
    assert int(Capabilities(mqes=127, to=15, css=0x41)) == int(found) == 0x8200F00007F


def test_status_and_version_are_decoded():
    assert ControllerStatus.from_int(0xB) == ControllerStatus(ready=True, fatal=True, shutdown=2)
    assert str(Version.from_int(0x10300)) == "1.3.0"


def test_a_four_byte_property_keeps_reserved_bits_and_drops_the_upper_dword():
    assert int(ControllerStatus.from_int(0x1234_8000_0001)) == 0x8000_0001


def test_any_size_can_be_asked_for_and_a_reserved_one_is_noticed():
    assert parse_property(set_property(0x14, 1 << 40, size=8)) == (0x14, 8, 1 << 40)
    assert parse_property(Command(opcode=0x7F, nsid=4, cdw10=2)).size is None


def test_a_value_or_size_that_cannot_be_sent_is_refused():
    with pytest.raises(ValueError, match="value must be"):
        set_property(Property.CONFIGURATION, 1 << 32)
    with pytest.raises(ValueError, match="4 or 8"):
        get_property(0, size=2)
