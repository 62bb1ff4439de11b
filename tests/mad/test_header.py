import pytest

from rdmapy import mad
from rdmapy.errors import FormatError


def test_header_fields_lie_where_the_specification_puts_them():
    packed = mad.Mad(
        mgmt_class=0x0F,
        class_version=2,
        method=0x81,
        status=0x000C,
        class_specific=0x0102,
        transaction_id=0x1122334455667788,
        attribute_id=0x0010,
        attribute_modifier=0xA1A2A3A4,
        data=b"hi",
    ).pack()
    header = bytes.fromhex("010f0281 000c0102 1122334455667788 00100000 a1a2a3a4")
    assert packed == (header + b"hi").ljust(256, b"\0")


@pytest.mark.parametrize(("method", "expected"), [(0x01, False), (0x03, False), (0x81, True)])
def test_top_bit_of_the_method_marks_a_response(method, expected):
    assert mad.Mad(method=method).is_response is expected


def test_too_much_data_is_refused_with_the_limit():
    with pytest.raises(ValueError, match=r"Mad\.data: 233 bytes .* 232"):
        mad.Mad(data=bytes(233)).pack()


def test_short_datagram_is_refused():
    with pytest.raises(FormatError, match="needs 256 bytes, but got 255"):
        mad.Mad.unpack(bytes(255))
