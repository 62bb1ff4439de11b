import dataclasses
import pickle

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdmapy._base.enums import OpenIntEnum
from rdmapy._base.records import (
    Record,
    converted,
    enumerated,
    flag,
    nested,
    octets,
    scattered,
    text,
    uint,
)
from rdmapy.errors import FormatError


class Colour(OpenIntEnum):
    RED = 1


class Inner(Record, size=2, byte_order="little"):
    value: int = uint(0, 2)


class Big(Record, size=32):
    word: int = uint(0, 2, default=7)
    odd: int = uint(2, 3)
    label: int = uint(5, 4, bits=(31, 12))
    rate: int = uint(8, 1, bits=(5, 0))
    urgent: bool = flag(8, bit=7)
    colour: Colour = enumerated(Colour, 9, 1, bits=(7, 4), default=Colour.RED)
    apart: int = scattered(13, 10)
    inner: Inner = nested(Inner, 11)
    cookie: bytes = octets(14, 4)
    name: str = text(18, 4, pad=b" ")


class Little(Record, size=20, byte_order="little"):
    low: int = uint(0, 2, bits=(8, 1))
    high: bool = flag(1, bit=7)
    huge: int = uint(2, 16)


FULL = Big(
    word=0x0102,
    odd=0x030405,
    label=0xABCDE,
    rate=0x15,
    urgent=True,
    colour=Colour(9),
    apart=0x6677,
    inner=Inner(value=0x1122),
    cookie=b"ab\0\0",
    name="é",
)
WIRE = bytes.fromhex("0102 030405 abcde095 90 77 2211 66 61620000 c3a92020").ljust(32, b"\0")


def test_every_kind_of_field_lands_on_its_bits():
    assert FULL.pack() == WIRE


@pytest.mark.parametrize("buffer", [bytes, bytearray, memoryview])
def test_unpacking_takes_any_buffer_and_ignores_what_follows(buffer):
    record = Big.unpack(buffer(WIRE + b"more"))
    assert record == FULL
    assert (type(record.colour), type(record.urgent), type(record.cookie)) == (Colour, bool, bytes)


def test_bits_of_a_little_endian_word_count_from_its_first_byte():
    assert Little(low=0xFF, high=True, huge=1 << 120).pack() == b"\xfe\x81" + bytes(15) + b"\1\0\0"


@given(st.binary(min_size=20, max_size=20))
def test_bits_that_no_field_covers_are_dropped_and_the_rest_kept(data):
    kept = bytes([data[0] & 0xFE, data[1] & 0x81]) + data[2:18] + bytes(2)
    assert Little.unpack(data).pack() == kept


def test_unpacked_record_is_an_ordinary_frozen_dataclass():
    record = Big.unpack(WIRE)
    assert {record, pickle.loads(pickle.dumps(record)), dataclasses.replace(record)} == {FULL}
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.word = 1
    with pytest.raises(TypeError):
        Inner(1)


def test_subclass_adds_fields_without_disturbing_its_base():
    class Longer(Inner, size=4):
        extra: int = uint(2, 2)

    assert Inner(value=1).pack() == b"\1\0"
    assert Longer(value=1, extra=2).pack() == b"\1\0\2\0"
    assert Inner.unpack(b"\1\0\2\0") == Inner(value=1)


def test_numpy_values_are_packed_whole():
    record = dataclasses.replace(
        FULL,
        rate=numpy.uint8(0x15),
        label=numpy.uint32(0xABCDE),
        cookie=numpy.frombuffer(b"ab", "u2"),
    )
    assert record.pack() == WIRE


def test_text_stops_at_a_nul_and_spells_out_bad_bytes():
    assert Big.unpack(WIRE[:18] + b"a\xff\0b" + bytes(10)).name == "a\\xff"


@pytest.mark.parametrize(
    ("name", "value", "error", "words"),
    [
        ("word", 65536, ValueError, "65536 is not in the range 0 to 65535"),
        ("word", -1, ValueError, "-1 is not in the range"),
        ("odd", 1 << 24, ValueError, "0 to 16777215"),
        ("rate", 64, ValueError, "0 to 63"),
        ("rate", -1, ValueError, "0 to 63"),
        ("urgent", 2, ValueError, "0 to 1"),
        ("apart", 65536, ValueError, "0 to 65535"),
        ("cookie", b"12345", ValueError, "5 bytes are more than the 4 that fit"),
        ("name", "ééé", ValueError, "6 bytes"),
        ("inner", Inner(value=-1), ValueError, "Inner.value"),
        ("word", 1.0, TypeError, "float"),
        ("rate", "1", TypeError, "str"),
        ("cookie", 3, TypeError, "int"),
        ("name", b"x", TypeError, "bytes"),
        ("inner", None, TypeError, "expected Inner"),
    ],
)
def test_value_that_does_not_fit_names_its_field(name, value, error, words):
    with pytest.raises(error, match=rf"Big\.{name}: .*{words}"):
        Big(**{name: value}).pack()


def test_too_few_bytes_are_a_format_error():
    with pytest.raises(FormatError, match="Big needs 32 bytes, but got 31"):
        Big.unpack(WIRE[:31])


def test_conversion_that_fails_is_a_format_error():
    class Digits(Record, size=2):
        number: int = converted(0, 2, decode=int, encode=b"%02d".__mod__, default=0)

    assert Digits.unpack(Digits(number=7).pack()).number == 7
    with pytest.raises(FormatError, match="not a valid Digits"):
        Digits.unpack(b"xx")


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda: uint(1, 1), "overlaps"),
        (lambda: octets(3, 1), "overlaps"),
        (lambda: uint(4, 8), "ends beyond byte 8"),
        (lambda: uint(4, 1, bits=(8, 0)), "do not lie in 1 bytes"),
    ],
)
def test_impossible_layout_is_refused(declare, words):
    def define_and_use():
        class Wrong(Record, size=8):
            first: int = uint(0, 4, bits=(31, 12))
            second: int = declare()

        Wrong().pack()

    with pytest.raises(TypeError, match=words):
        define_and_use()
