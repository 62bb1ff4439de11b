import pytest

from rdmapy.nvme.wire.connect import ConnectCommand
from rdmapy.nvme.wire.properties import get_property
from rdmapy.nvme.wire.status import Status, answer_to


def test_a_status_is_its_type_and_code():
    status = Status.CONNECT_INVALID_PARAMETERS
    assert (status, status.type, status.code) == (0x182, 1, 0x82)
    assert repr(status) == "<Status.CONNECT_INVALID_PARAMETERS: 0x182>"


@pytest.mark.parametrize(
    ("number", "opcode", "text"),
    [
        (0x182, 0x7F, "connect invalid parameters"),
        (0x182, 0x01, "write to read only range"),
        (0x184, 0x01, "unknown"),
        (0x190, 0x02, "discover restart"),
        (0x191, 0x06, "authentication required"),
        (0x080, 0x02, "LBA out of range"),
        (0x285, 0x05, "compare failure"),
        (0x302, 0x02, "ANA inaccessible"),
        (0x029, 0x01, "FDP disabled"),
        (0x087, 0x02, "key does not exist"),
        (0x1B9, 0x01, "zone is full"),
        (0x0C1, 0x02, "vendor-specific status"),
        (0x701, 0x02, "vendor-specific status"),
    ],
)
def test_the_name_depends_on_the_opcode(number, opcode, text):
    assert Status(number).for_opcode(opcode).text == text


def test_both_names_of_a_number_are_the_same_key():
    renamed = Status(0x182).for_opcode(0x01)
    assert len({renamed, Status.WRITE_TO_READ_ONLY_RANGE, 0x182}) == 1
    assert renamed.for_opcode(0x7F) is Status.CONNECT_INVALID_PARAMETERS


def test_only_a_connect_is_refused_with_a_status_named_after_it():
    assert answer_to(ConnectCommand().to_command(), 0x182) is Status.CONNECT_INVALID_PARAMETERS
    of_a_property = answer_to(get_property(0x14), 0x182)
    assert (of_a_property, of_a_property.text) == (0x182, "invalid parameters")
