import pytest

from rdmapy import ProtocolError, RemoteBuffer
from rdmapy.ping import protocol


def test_the_smallest_payload_is_that_of_rping():
    assert protocol.payload(0, 23) == b"rdma-ping-0: ABCDEFGHI\0"


def test_letters_start_one_later_each_ping_and_wrap_after_z():
    assert protocol.payload(56, 23) == b"rdma-ping-56: yzABCDEF\0"


@pytest.mark.parametrize("sequence", [0, 57, 58, 10**30])
@pytest.mark.parametrize("size", [23, 64, 65535])
def test_a_payload_has_its_size_and_one_nul_at_the_end(sequence, size):
    text = protocol.payload(sequence, size)
    assert (len(text), text.index(0)) == (size, size - 1)


def test_an_offer_is_address_key_and_size_in_network_order():
    buffer = RemoteBuffer(address=0x0102030405060708, length=0x40, rkey=0x0A0B0C0D)
    packed = bytes.fromhex("0102030405060708 0a0b0c0d 00000040")
    assert protocol.pack_offer(buffer) == packed
    assert protocol.unpack_offer(packed) == buffer


@pytest.mark.parametrize(("address", "size"), [(0, 0), (0, 65536), (0, 2**32 - 1), (2**64 - 8, 64)])
def test_an_impossible_offer_is_refused(address, size):
    with pytest.raises(ProtocolError, match=f"offered {size} bytes"):
        protocol.unpack_offer(protocol.pack_offer(RemoteBuffer(address, size, 1)))


def test_a_greeting_survives_padding():
    assert protocol.mtu_in_greeting(protocol.pack_greeting(1024).ljust(196, b"\0")) == 1024


@pytest.mark.parametrize("data", [b"", bytes(196), b"rdmapy", protocol.pack_greeting(1500)])
def test_other_private_data_is_no_greeting(data):
    assert protocol.mtu_in_greeting(data) is None
