import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rdmapy.nvme.wire import admin
from rdmapy.nvme.wire.command import Command, fill
from rdmapy.nvme.wire.completion import Completion
from rdmapy.nvme.wire.opcodes import Feature, IdentifyType, LogPage
from tests.nvme.wire import captured


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("IDENTIFY_CONTROLLER", admin.identify(IdentifyType.CONTROLLER)),
        ("IDENTIFY_DESCRIPTORS", admin.identify(IdentifyType.NAMESPACE_DESCRIPTORS, nsid=1)),
        ("GET_SMART_LOG", admin.get_log_page(LogPage.SMART, 512)),
        ("GET_DISCOVERY_HEADER", admin.get_log_page(LogPage.DISCOVERY, 1024, retain_event=True)),
        ("SET_QUEUE_COUNT", admin.set_features(0x07, admin.pack_queue_count(1))),
        ("SET_ASYNC_EVENTS", admin.set_features(Feature.ASYNC_EVENT_CONFIGURATION, 0x900)),
        ("ASYNC_EVENT_REQUEST", admin.async_event_request()),
    ],
)
def test_commands_are_built_as_linux_builds_them(name, command):
    theirs = Command.unpack(getattr(captured, name))
    assert fill(command, theirs.command_id, theirs.sgl) == getattr(captured, name)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 1 << 32), st.integers(0, (1 << 62) - 1), st.booleans(), st.integers(0, 127))
def test_a_log_request_survives_the_wire(dwords, start, retain, specific):
    command = admin.get_log_page(
        0xC0, 4 * dwords, offset=4 * start, nsid=3, retain_event=retain, specific=specific
    )
    request = admin.parse_log_page(Command.unpack(command.pack()))
    assert request == (0xC0, 4 * dwords, 4 * start, 3, retain, specific)


def test_parsers_undo_builders():
    identify = admin.identify(6, nsid=2, controller_id=3, command_set=4)
    assert admin.parse_identify(identify) == (6, 2, 3, 4)
    assert admin.parse_features(admin.get_features(4, select=3, value=9)) == (4, 9, 0, 3, False)
    assert admin.parse_features(admin.set_features(6, 1, nsid=2, save=True)) == (6, 1, 2, 0, True)
    assert admin.abort(1, 0x1234).cdw10 == 0x1234_0001
    assert admin.parse_abort(admin.abort(1, 0x1234)) == (1, 0x1234)


def test_the_queue_count_is_the_smaller_half_plus_one():
    assert (
        admin.unpack_queue_count(Completion.unpack(captured.QUEUE_COUNT_COMPLETION).result) == 128
    )
    assert admin.unpack_queue_count(0x0001_0007) == 2
    assert admin.pack_queue_count(4) == 0x0003_0003


def test_events_travel_as_a_result():
    assert int(admin.NAMESPACES_CHANGED) == 0x04_00_02
    assert admin.AsyncEvent.from_int(0x70_F0_02) == admin.DISCOVERY_CHANGED


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: admin.identify(0x100), "kind must be from 0 to 255"),
        (lambda: admin.get_log_page(2, 0), "length must be"),
        (lambda: admin.get_log_page(2, 6), "multiples of 4"),
        (lambda: admin.get_log_page(2, 4, offset=2), "multiples of 4"),
        (lambda: admin.pack_queue_count(0), "io_queues must be"),
        (lambda: admin.abort(1 << 16, 0), "queue_id must be"),
    ],
)
def test_an_argument_cannot_spill_into_its_neighbour(build, message):
    with pytest.raises(ValueError, match=message):
        build()
