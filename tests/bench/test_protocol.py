import pytest

from rdmapy import ProtocolError, RemoteBuffer
from rdmapy.bench import protocol


def test_a_request_survives_padding():
    assert protocol.unpack_request(protocol.pack_request(4096).ljust(56, b"\0")) == 4096


@pytest.mark.parametrize("size", [0, protocol.LARGEST_SIZE + 1, 2**64 - 1])
def test_a_size_out_of_range_is_refused(size):
    with pytest.raises(ProtocolError, match=f"not {size}$"):
        protocol.unpack_request(protocol.pack_request(size))


@pytest.mark.parametrize("data", [b"", bytes(56), b"BQ\x02" + bytes(9), b"BQ\x01", b"\x1b[2J" * 14])
def test_the_answer_to_a_foreign_request_repeats_nothing_of_it(data):
    with pytest.raises(ProtocolError, match=r"^this port serves only rdmapy bench, protocol 1$"):
        protocol.unpack_request(data)


def test_a_server_must_lend_what_was_asked_for():
    with pytest.raises(ProtocolError, match="lent 63 bytes when asked for 64"):
        protocol.unpack_reply("peer", RemoteBuffer(0x1000, 63, 1).pack(), 64)
