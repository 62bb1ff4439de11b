import random

import pytest

from rdmapy.nvme.wire.protection import Protection, crc16


def bit_by_bit(data):
    crc = 0
    for byte in data:
        crc ^= byte << 8
        for _ in range(8):
            crc = crc << 1 ^ (0x1_8BB7 if crc & 0x8000 else 0)
    return crc


def test_the_guard_is_the_crc_of_t10_dif():
    assert crc16(b"123456789") == 0xD0DB
    for length in (0, 1, 2, 511, 512, 520, 4096, 4216):
        data = random.Random(length).randbytes(length)
        assert crc16(data) == bit_by_bit(data)


@pytest.mark.parametrize("offset", [512, 520])
def test_filled_blocks_pass_only_unchanged_and_in_their_place(offset):
    protection = Protection(type=1, block_size=528, offset=offset)
    blocks = memoryview(bytearray(b"x" * 2 * 528))
    protection.fill(blocks, 1 << 32 | 7)
    guard = bit_by_bit(b"x" * offset).to_bytes(2, "big")
    assert blocks[528 + offset :][:8] == guard + b"xx\0\0\0\x08"
    assert protection.first_mismatch(blocks, 7) is None
    assert protection.first_mismatch(blocks, 9) == (9, "reference tag", 9, 7)
    blocks[528 + offset - 1] ^= 1
    assert protection.first_mismatch(blocks, 7)[:2] == (8, "guard")


def test_type_3_has_no_reference_tag_and_needs_both_tags_to_go_unchecked():
    one, three = (Protection(type=number, block_size=520, offset=512) for number in (1, 3))
    block = memoryview(bytearray(b"x" * 514 + b"\xff\xff" + b"mine"))
    assert one.first_mismatch(block, 5) is None
    assert three.first_mismatch(block, 5).field == "guard"
    three.fill(block, 5)
    assert (three.first_mismatch(block, 6), block[516:]) == (None, b"mine")
