import dataclasses
import uuid

import pytest

from rdmapy.nvme.wire import connect
from rdmapy.nvme.wire.command import Command, fill
from rdmapy.nvme.wire.connect import ConnectCommand, ConnectData
from tests.nvme.wire import captured

DATA = ConnectData(
    host_id=uuid.UUID("11111111-2222-3333-4444-555555555555"),
    subsystem_nqn="nqn.2026-12.test:open",
    host_nqn="nqn.2026-12.test:host",
)


def test_an_admin_connect_is_built_as_linux_builds_it():
    command = ConnectCommand(keep_alive_ms=5000).to_command()
    assert (command.command_id, command.sgl) == (None, None)
    assert fill(command, 0, Command.unpack(captured.ADMIN_CONNECT).sgl) == captured.ADMIN_CONNECT
    assert DATA.pack() == captured.ADMIN_CONNECT_DATA


def test_an_io_connect_from_linux_is_understood():
    command = Command.unpack(captured.IO_CONNECT_CAPSULE)
    assert ConnectCommand.from_command(command) == ConnectCommand(queue_id=1, sq_size=15)
    data = ConnectData.unpack(captured.IO_CONNECT_CAPSULE[64:])
    assert data == dataclasses.replace(DATA, controller_id=1)


@pytest.mark.parametrize(
    ("result", "field"),
    [
        (0x10100, "subsystem_nqn"),
        (0x10200, "host_nqn"),
        (0x10010, "controller_id"),
        (0x0002A, "queue_id"),
        (0x0002C, "sq_size"),
        (0xDEAD_0000_002C, "sq_size"),
        (0x1002C, None),
        (0, None),
    ],
)
def test_the_results_of_linux_point_at_fields(result, field):
    assert connect.field_at_fault(result) == field


@pytest.mark.parametrize(("record", "base"), [(ConnectCommand, 0), (ConnectData, 0x10000)])
def test_every_field_is_blamed_at_the_byte_where_it_starts(record, base):
    values = {int: 1, str: "x", uuid.UUID: uuid.UUID(int=1 << 127)}
    for field in dataclasses.fields(record):
        changed = record(**{field.name: values[type(field.default)]}).pack()
        start = next(i for i, byte in enumerate(record().pack()) if byte != changed[i])
        assert connect.result_blaming(field.name) == base + start


def test_a_successful_result_names_the_controller_and_may_demand_authentication():
    assert connect.connected_controller_id(0x20007) == 7
    assert connect.needs_authentication(0x20007)
    assert not connect.needs_authentication(7)


def test_a_host_id_must_be_a_uuid():
    with pytest.raises(TypeError, match="host_id: expected a UUID"):
        ConnectData(host_id="me").pack()
