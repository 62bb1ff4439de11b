import dataclasses

import pytest

from rdmapy.errors import ProtocolError
from rdmapy.nvme.wire import identify
from rdmapy.nvme.wire.identify import ControllerInfo, LBAFormat, NamespaceInfo
from rdmapy.nvme.wire.properties import Capabilities
from tests.nvme.wire import captured


def test_the_linux_controller_is_understood():
    info = ControllerInfo.unpack(captured.CONTROLLER)
    assert (info.serial, info.model, info.firmware) == ("e2238d62c05071594a94", "Linux", "6.1.0-59")
    assert (info.controller_id, info.subsystem_nqn) == (1, "nqn.2026-12.test:open")
    assert (str(info.version), info.mdts, info.kas, info.nn) == ("1.3.0", 8, 10, 1024)
    assert (info.sgls, info.ioccsz, info.in_capsule_size) == (0x100005, 260, 4096)
    assert info.oncs == identify.ONCS_DATASET_MANAGEMENT | identify.ONCS_WRITE_ZEROES


def test_everything_that_linux_reports_has_a_field_apart_from_power_states():
    assert ControllerInfo.unpack(captured.CONTROLLER).pack()[:2048] == captured.CONTROLLER[:2048]
    discovery = captured.DISCOVERY_CONTROLLER
    assert ControllerInfo.unpack(discovery).pack() == discovery
    assert NamespaceInfo.unpack(captured.NAMESPACE).pack() == captured.NAMESPACE


def test_raw_bytes_outlive_the_buffer_but_not_a_change():
    buffer = bytearray(captured.CONTROLLER + b"beyond")
    info = ControllerInfo.unpack(memoryview(buffer))
    buffer.clear()
    assert info.raw == captured.CONTROLLER
    assert dataclasses.replace(info, mdts=5).raw[77] == 5


@pytest.mark.parametrize(
    ("mdts", "mpsmin", "limit"),
    [(8, 0, 1 << 20), (1, 4, 1 << 17), (0, 0, 1 << 23), (255, 15, 1 << 23)],
)
def test_the_transfer_limit_counts_the_controllers_pages_up_to_a_ceiling(mdts, mpsmin, limit):
    info, capabilities = ControllerInfo(mdts=mdts), Capabilities(mpsmin=mpsmin)
    assert identify.transfer_limit(info, capabilities, ceiling=1 << 23) == limit


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({"ioccsz": identify.capsule_units(8192)}, 8192),
        ({"ioccsz": 260, "icdoff": 4}, 4032),
        ({"ioccsz": 260, "icdoff": 999}, 0),
        ({"ioccsz": 260, "sgls": 5}, 0),
    ],
)
def test_in_capsule_data_needs_support_and_room(fields, size):
    assert ControllerInfo(**{"sgls": 0x100005, **fields}).in_capsule_size == size


@pytest.mark.parametrize("fields", [{"ioccsz": 3}, {"iorcsz": 0}])
def test_capsules_too_small_for_io_are_a_protocol_error(fields):
    identify.check_io_controller(ControllerInfo())
    with pytest.raises(ProtocolError, match=next(iter(fields)).upper()):
        identify.check_io_controller(ControllerInfo(**fields))


def test_the_linux_namespace_is_understood():
    info = NamespaceInfo.unpack(captured.NAMESPACE)
    assert (info.active, info.nsze) == (True, 131072)
    assert identify.format_in_use(info) == LBAFormat(lbads=9)
    assert not NamespaceInfo.unpack(bytes(4096)).active


def test_the_upper_bits_of_the_format_index_count_only_with_more_than_16_formats():
    formats = tuple(LBAFormat(ms=index, lbads=12) for index in range(64))
    many = NamespaceInfo(nlbaf=63, flbas=0x71, lba_formats=formats)
    assert identify.format_in_use(NamespaceInfo.unpack(many.pack())).ms == 49
    assert identify.format_in_use(dataclasses.replace(many, nlbaf=15)).ms == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"lba_formats": ()},
        {"lba_formats": (LBAFormat(lbads=8),)},
        {"lba_formats": (LBAFormat(lbads=255),)},
        {"lba_formats": (LBAFormat(lbads=9),) * 2, "flbas": 1},
    ],
)
def test_an_impossible_format_is_a_protocol_error(fields):
    with pytest.raises(ProtocolError, match="the namespace"):
        identify.format_in_use(NamespaceInfo(ncap=1, **fields))


def test_padding_is_no_part_of_the_subsystems_name():
    padded = ControllerInfo(subsystem_nqn="name".ljust(256))
    assert ControllerInfo.unpack(padded.pack()).subsystem_nqn == "name"
