import pytest

from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.completion import Completion
from rdmapy.nvme.wire.connect import ConnectCommand
from rdmapy.nvme.wire.describe import describe_command, describe_status
from tests.nvme.wire import captured


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ADMIN_CONNECT", "Connect (queue 0, depth 32)"),
        ("GET_CAP", "Property Get (capabilities)"),
        ("SET_CC_ENABLE", "Property Set (configuration = 0x460061)"),
        ("IDENTIFY_DESCRIPTORS", "Identify (namespace descriptors, NSID 1)"),
        ("GET_DISCOVERY_HEADER", "Get Log Page (discovery, 1024 bytes at 0)"),
        ("SET_QUEUE_COUNT", "Set Features (number of queues = 0x0)"),
        ("ASYNC_EVENT_REQUEST", "Async Event Request"),
    ],
)
def test_admin_commands_are_described_with_their_arguments(name, text):
    assert describe_command(Command.unpack(getattr(captured, name)), admin=True) == text


def test_the_queue_decides_what_an_opcode_means():
    command = Command.unpack(captured.READ)
    assert describe_command(command, admin=False) == "Read (namespace 1, LBA 24, 8 blocks)"
    assert describe_command(command, admin=True).startswith("Get Log Page (log 0x18,")


def test_unknown_commands_are_described_by_number():
    assert describe_command(Command(opcode=0xC1), admin=True) == "admin command 0xc1"
    assert describe_command(Command(opcode=0x7F, nsid=9), admin=True) == "Fabrics command 0x09"
    assert describe_command(Command(opcode=0x81), admin=False) == "I/O command 0x81 (namespace 0)"


def test_only_a_refused_connect_blames_a_field():
    refusal = Completion(status=0x182, result=0x10100, do_not_retry=True)
    assert describe_status(ConnectCommand().to_command(), refusal) == (
        "status 0x182 (connect invalid parameters: subsystem_nqn), do not retry"
    )
    assert describe_status(Command(opcode=1, nsid=1), refusal) == (
        "status 0x182 (write to read only range), do not retry"
    )
