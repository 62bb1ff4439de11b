import pytest

from rdmapy.errors import FormatError, ProtocolError
from rdmapy.nvme.wire.discovery import (
    DiscoveryEntry,
    DiscoveryHeader,
    SubsystemType,
    log_size,
    pack_discovery_log,
    unpack_discovery_log,
)
from rdmapy.nvme.wire.nqn import DISCOVERY_NQN
from tests.nvme.wire import captured


def test_the_log_of_linux_is_understood():
    assert DiscoveryHeader.unpack(captured.DISCOVERY_LOG).generation == 3
    itself, storage = unpack_discovery_log(captured.DISCOVERY_LOG)
    assert itself.subsystem_type is SubsystemType.CURRENT_DISCOVERY
    assert itself.subsystem_nqn == DISCOVERY_NQN
    assert storage == DiscoveryEntry(
        requirements=4, port_id=1, subsystem_nqn="nqn.2026-12.test:open", address="198.51.100.2"
    )
    assert storage.raw == captured.DISCOVERY_LOG[2048:]


def test_addresses_are_padded_with_spaces_as_the_specification_asks():
    entry = DiscoveryEntry(address="192.0.2.1", subsystem_nqn="a")
    log = pack_discovery_log([entry], generation=7)
    assert log[1024 + 512 : 1024 + 768] == b"192.0.2.1".ljust(256)
    assert unpack_discovery_log(log) == [entry]


@pytest.mark.parametrize(
    ("service_id", "port"),
    [("4420", 4420), ("none", None), ("", None), ("65536", None), ("²", None)],
)
def test_the_port_is_a_number_only_where_the_service_id_is_one(service_id, port):
    assert DiscoveryEntry(service_id=service_id).port == port


@pytest.mark.parametrize("fields", [{"entry_count": 1 << 60}, {"record_format": 1}])
def test_an_absurd_header_is_a_protocol_error(fields):
    with pytest.raises(ProtocolError, match="the discovery log"):
        log_size(DiscoveryHeader(**fields))


def test_a_log_shorter_than_its_count_is_refused():
    with pytest.raises(FormatError, match="needs 3072 bytes, but got 3071"):
        unpack_discovery_log(captured.DISCOVERY_LOG[:-1])


def test_padding_is_no_part_of_a_name_or_an_address():
    padded = DiscoveryEntry(subsystem_nqn="a b".ljust(256), address=" ::1 \0x", service_id=" 4420")
    entry = DiscoveryEntry.unpack(padded.pack())
    assert (entry.subsystem_nqn, entry.address, entry.service_id) == ("a b", "::1", "4420")
