import hashlib
import zlib

import pytest

from rdmapy.errors import FormatError
from rdmapy.nvme.load.stamp import BlockFault, check_blocks, stamp_blocks


def stamped(lba=10, generation=2, blocks=1, block_size=512):
    buffer = bytearray(blocks * block_size)
    stamp_blocks(buffer, lba=lba, generation=generation, block_size=block_size)
    return buffer


def check(buffer, generation=2):
    return check_blocks(buffer, lba=10, generation=generation, block_size=512)


def test_the_stored_format_never_changes():
    block = stamped(lba=0x0102, generation=3)
    assert block[:32] == bytes.fromhex(
        "e5e6b5ad 52444d415059 0100 00020000 0201000000000000 0300000000000000"
    )
    stream = hashlib.shake_128(b"rdmapy block stamp 1").digest(70000)
    assert block[32:] == stream[(0x0102 * 4099 + 3 * 257) % 65521 :][:480]
    assert (
        zlib.crc32(stamped(lba=1 << 63, generation=1 << 40, blocks=4, block_size=4096))
        == 0xDEA910DE
    )


def test_intact_blocks_pass_with_one_generation_one_each_or_any():
    assert check(stamped(blocks=3)) == []
    mixed = stamped(10, 5) + stamped(11, 6) + stamped(12, 7)
    assert check(mixed, [5, 6, None]) == check(bytes(mixed), None) == []


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (stamped(11, 1), "block 11 is stale: it holds generation 1, not 2"),
        (stamped(11, 3), "block 11 is too new: it holds generation 3, not 2"),
        (stamped(99, 2), "block 11 is misplaced: it holds block 99, generation 2"),
        (bytes(512), "block 11 was never written: it holds no stamp"),
        (
            stamped(11, 2)[:256] + stamped(11, 1)[256:],
            "block 11 is corrupt: its checksum does not match",
        ),
    ],
    ids=["stale", "too new", "misplaced", "blank", "torn"],
)
def test_a_bad_block_is_named_among_good_ones(block, message):
    assert [str(bad) for bad in check(stamped(10) + block + stamped(12))] == [message]


def test_a_flipped_bit_in_any_byte_is_corruption():
    for index in range(512):
        block = stamped()
        block[index] ^= 1 << index % 8
        assert [bad.fault for bad in check(block)] == [BlockFault.CORRUPT]


def test_a_later_version_is_not_mistaken_for_damage():
    block = stamped()
    block[10] = 2
    block[:4] = zlib.crc32(block[4:]).to_bytes(4, "little")
    with pytest.raises(FormatError, match="version 2"):
        check(block)


@pytest.mark.parametrize(
    "wrong", [{"block_size": 0}, {"block_size": 500}, {"lba": -1}, {"generation": 1 << 64}]
)
def test_bad_arguments_leave_the_buffer_alone(wrong):
    buffer = bytearray(512)
    with pytest.raises(ValueError, match=str(next(iter(wrong.values())))):
        stamp_blocks(buffer, **{"lba": 0, "generation": 0, "block_size": 512, **wrong})
    assert buffer == bytes(512)


def test_there_must_be_a_generation_for_each_block():
    with pytest.raises(ValueError, match="1 generations were given for 2 blocks"):
        check(stamped(blocks=2), [2])
