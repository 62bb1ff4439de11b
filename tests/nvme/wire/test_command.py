import pytest

from rdmapy.nvme.wire.command import Command, fill, returns_data, sends_data
from rdmapy.nvme.wire.sgl import NO_DATA, InCapsuleSGL, KeyedSGL
from tests.nvme.wire import captured


def test_a_read_from_linux_is_understood():
    command = Command.unpack(captured.READ)
    assert (command.opcode, command.command_id, command.nsid) == (2, 15, 1)
    assert (command.lba, command.blocks, command.fabrics_type) == (24, 8, None)
    assert (command.sgl.length, command.sgl.rkey, command.sgl.type) == (4096, 0x4856, 0x4F)
    assert command.pack() == captured.READ


def test_in_capsule_data_is_told_from_keyed():
    assert Command.unpack(captured.IO_CONNECT_CAPSULE).sgl == InCapsuleSGL(length=1024)


def test_a_descriptor_of_unknown_type_keeps_all_its_bytes():
    data = bytes(range(64))
    assert Command.unpack(data).sgl.type == 39
    assert Command.unpack(data).pack() == data


def test_a_queue_fills_in_what_the_script_left_open():
    sgl = Command.unpack(captured.IDENTIFY_CONTROLLER).sgl
    assert fill(Command(opcode=0x06, cdw10=1), 0x16, sgl) == captured.IDENTIFY_CONTROLLER


def test_a_queue_leaves_alone_what_the_script_chose_even_zero():
    command = Command(opcode=0x06, flags=0, command_id=0, sgl=NO_DATA)
    assert fill(command, 7, KeyedSGL(length=4096)) == command.pack()


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"opcode": 256}, ValueError),
        ({"command_id": 1 << 16}, ValueError),
        ({"command_id": -1}, ValueError),
        ({"command_id": "1"}, TypeError),
        ({"sgl": b"raw"}, TypeError),
        ({"sgl": KeyedSGL(length=1 << 24)}, ValueError),
        ({"cdw12": -1}, ValueError),
    ],
)
def test_a_field_that_does_not_fit_is_named(fields, error):
    with pytest.raises(error, match=f"Command.{next(iter(fields))}"):
        Command(**fields).pack()


@pytest.mark.parametrize(
    ("command", "direction"),
    [
        (Command(opcode=0x00, nsid=1), (False, False)),
        (Command(opcode=0x01, nsid=2), (True, False)),
        (Command(opcode=0x02, nsid=1), (False, True)),
        (Command(opcode=0x7F, nsid=1), (True, False)),
        (Command(opcode=0x7F, nsid=4), (False, False)),
    ],
)
def test_direction_comes_from_the_opcode_or_the_fabrics_type(command, direction):
    assert (sends_data(command), returns_data(command)) == direction
