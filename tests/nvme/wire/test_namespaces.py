import struct
import uuid

import pytest

from rdmapy.errors import FormatError, ProtocolError
from rdmapy.nvme.wire.namespaces import (
    NamespaceDescriptors,
    pack_namespace_list,
    unpack_namespace_list,
)
from tests.nvme.wire import captured


def test_the_list_of_linux_is_understood():
    assert unpack_namespace_list(captured.NAMESPACE_LIST) == [1]
    assert pack_namespace_list([1]) == captured.NAMESPACE_LIST


def test_a_long_list_comes_in_sorted_pages():
    nsids = range(1030, 0, -1)
    assert unpack_namespace_list(pack_namespace_list(nsids)) == list(range(1, 1025))
    rest = pack_namespace_list(nsids, after=1024)
    assert unpack_namespace_list(rest, after=1024) == list(range(1025, 1031))


@pytest.mark.parametrize("nsids", [(6, 6), (7, 6), (5, 6), (6, 0xFFFF_FFFF)])
def test_a_list_that_does_not_rise_through_valid_ids_is_a_protocol_error(nsids):
    with pytest.raises(ProtocolError, match="active namespaces"):
        unpack_namespace_list(struct.pack("<2I4088x", *nsids), after=5)


def test_the_descriptors_of_linux_are_understood():
    found = NamespaceDescriptors.unpack(captured.DESCRIPTORS)
    identifier = uuid.UUID("cbb3916b-a503-4c65-967f-b1bbe707529b")
    assert found == NamespaceDescriptors(uuid=identifier, command_set=0)
    assert found.pack() == found.raw == captured.DESCRIPTORS


def test_descriptors_of_unknown_type_are_stepped_over():
    known = NamespaceDescriptors(eui64=b"e" * 8, nguid=b"g" * 16)
    assert NamespaceDescriptors.unpack(b"\x09\x03\0\0abc" + known.pack()) == known


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"\x03\x0f".ljust(4096, b"\0"), "has 15 bytes, not 16"), (b"\xff" * 4096, "runs past")],
    ids=["wrong length", "overrun"],
)
def test_a_descriptors_length_is_checked(data, message):
    with pytest.raises(ProtocolError, match=message):
        NamespaceDescriptors.unpack(data)


def test_an_identifier_of_the_wrong_length_is_not_packed():
    with pytest.raises(ValueError, match="has 3 bytes, not 8"):
        NamespaceDescriptors(eui64=b"abc").pack()


@pytest.mark.parametrize("unpack", [unpack_namespace_list, NamespaceDescriptors.unpack])
def test_a_short_list_is_refused(unpack):
    with pytest.raises(FormatError, match="needs 4096 bytes"):
        unpack(bytes(4095))
