"""What a power cut loses."""

import random
import tracemalloc

import pytest

from rdmapy import nvme
from rdmapy.nvme import Feature, IOOpcode, LogPage
from rdmapy.nvme.wire import admin, nvm
from tests.support.on_bytes import Host, running


def blocks(text):
    return b"".join(bytes([letter]) * 512 for letter in text)


@pytest.mark.parametrize("in_file", [False, True])
def test_only_what_was_flushed_or_forced_stays(tmp_path, in_file):
    with running(size=1 << 20, file=tmp_path / "image" if in_file else None) as target:
        target.set_write_cache(1 << 20)
        host = Host(target)
        host.write(0, blocks(b"aaaaaaa"))
        host.io.execute(nvm.flush(1))
        host.write(0, blocks(b"bbb")), host.write(0, blocks(b"c"))
        host.write(1, blocks(b"F"), force_unit_access=True)
        target.namespaces[0].write(2, blocks(b"T"))
        host.io.execute(nvm.write_zeroes(1, 3, 1))
        host.io.execute(*nvm.deallocate(1, [(4, 1)]))
        host.io.execute(*nvm.copy(1, [(0, 1)], 5))
        assert host.read(0, 7) == blocks(b"cFT\0\0ca")
        assert target.cut_power() == 4
        assert host.admin.link.ended
        host = Host(target)
        assert host.read(0, 7) == blocks(b"aFTaaaa")
        assert nvme.SmartLog.unpack(host.log(LogPage.SMART, 512)).unsafe_shutdowns == 1


def test_a_shutdown_or_a_cache_that_is_off_loses_nothing(target, host, other):
    target.set_write_cache(1 << 20)
    host.write(0, blocks(b"a"))
    host.admin.execute(nvme.Command(opcode=0x7F, cdw11=0x14, cdw12=0x00464001))
    assert target.cut_power() == 0
    host = Host(target)
    host.admin.execute(admin.set_features(Feature.VOLATILE_WRITE_CACHE, 0))
    host.write(1, blocks(b"bb")), host.io.execute(*nvm.deallocate(1, [(2, 1)]))
    assert target.cut_power() == 0
    assert target.namespaces[0].read(0, blocks=3) == blocks(b"ab\0")


def test_a_full_cache_keeps_the_latest_writes_in_bounded_memory():
    with running(size=1 << 32, history=0) as target:
        target.set_write_cache(4 * 512)
        host = Host(target)
        tracemalloc.start()
        host.io.execute(*nvm.deallocate(1, [(0, 1 << 23)]))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        host.write(0, blocks(b"abc")), host.write(3, blocks(b"def"))
        assert (target.cut_power(), peak < 1 << 20) == (4, True)
        assert target.namespaces[0].read(0, blocks=6) == blocks(b"ab\0\0\0\0")


def test_after_any_history_a_block_holds_its_flushed_write_or_a_later_one(target):
    target.set_write_cache(8 * 512)
    draw, allowed, host = random.Random(1), [[0] for _ in range(24)], Host(target)
    for value in range(1, 250):
        lba, count, forced = draw.randrange(12), draw.randint(1, 12), draw.random() < 0.2
        host.write(lba, blocks([value] * count), force_unit_access=forced)
        for index in range(lba, lba + count):
            allowed[index] = [value] if forced else [*allowed[index], value]
        if draw.random() < 0.1:
            host.io.execute(nvm.flush(1))
            allowed = [values[-1:] for values in allowed]
        if draw.random() < 0.2:
            target.cut_power()
            host = Host(target)
            found = host.read(0, 24)[::512]
            assert all(each in values for each, values in zip(found, allowed, strict=True))
            allowed = [[each] for each in found]


def test_a_rule_can_cut_the_power_and_a_held_write_goes_with_it(target, host):
    with pytest.raises(ValueError, match="set_write_cache"):
        target.cut_power()
    target.set_write_cache(1 << 20)
    target.on(IOOpcode.FLUSH).call(lambda seen: target.cut_power())
    with target.on(IOOpcode.WRITE, lba=1).hold(before=True):
        host.write(0, blocks(b"a"))
        host.io.submit(nvm.write(1, 1, 1), blocks(b"b"))
        assert not host.io.answered(host.io.submit(nvm.flush(1)))
    assert target.namespaces[0].read(0, blocks=2) == bytes(1024)
