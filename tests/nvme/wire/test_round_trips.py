"""Whatever bytes a peer sends, a record of them can be made, described and sent back."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rdmapy.nvme.wire import admin, cm, connect, discovery, identify, logs, properties
from rdmapy.nvme.wire.command import Command
from rdmapy.nvme.wire.completion import Completion
from rdmapy.nvme.wire.describe import describe_command, describe_status

quick = settings(max_examples=20, derandomize=True, deadline=None, database=None)

NUMERIC_RECORDS = [
    admin.AsyncEvent,
    cm.CMReject,
    cm.CMReply,
    cm.CMRequest,
    Command,
    Completion,
    connect.ConnectCommand,
    discovery.DiscoveryHeader,
    identify.NamespaceInfo,
    identify.NVMLimits,
    logs.CommandEffects,
    logs.ErrorLogEntry,
    logs.SmartLog,
    properties.Capabilities,
    properties.Configuration,
    properties.ControllerStatus,
    properties.Version,
]


@quick
@given(st.integers(0, 1 << 32))
def test_packing_keeps_every_field(seed):
    data = random.Random(seed).randbytes(4096)
    for kind in NUMERIC_RECORDS:
        record = kind.unpack(data)
        assert kind.unpack(record.pack()) == record


@pytest.mark.parametrize("kind", [identify.ControllerInfo, discovery.DiscoveryEntry])
def test_text_that_is_not_utf8_is_spelt_out_and_kept_raw(kind):
    record = kind.unpack(b"\xff" * kind.SIZE)
    assert record.subsystem_nqn == r"\xff" * 256
    assert record.raw == b"\xff" * kind.SIZE


@quick
@given(st.binary(min_size=63, max_size=63), st.binary(min_size=16, max_size=16))
def test_any_command_and_completion_can_be_described(rest, answer):
    completion = Completion.unpack(answer)
    for opcode in (0x02, 0x06, 0x08, 0x09, 0x7F, 0xFF):
        command = Command.unpack(bytes([opcode]) + rest)
        for on_admin_queue in (True, False):
            assert describe_command(command, admin=on_admin_queue).isprintable()
        assert f"{int(completion.status):#05x}" in describe_status(command, completion)
