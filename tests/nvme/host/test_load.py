from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import rdmapy
from rdmapy import nvme
from rdmapy.nvme import BlockFault

pytestmark = pytest.mark.lab_only


@pytest.mark.parametrize("depth", [1, 32])
def test_the_controller_sees_exactly_the_commands_that_are_reported(ctrl, depth):
    ns, before = ctrl.namespace(1), ctrl.smart_log()
    load = ns.run_load(count=150, depth=depth, write_fraction=0.3, random=True, seed=7)
    after = ctrl.smart_log()
    assert (load.completed, load.failed, load.lost, load.error) == (150, 0, 0, None)
    assert 25 < load.writes < 65
    assert after.write_commands - before.write_commands == load.writes
    assert after.read_commands - before.read_commands == load.reads
    latency = load.latency
    assert 0 < latency.min <= latency.p50 <= latency.p99 <= latency.max <= load.seconds
    assert load.bytes_per_second == pytest.approx(150 * 4096 / load.seconds)
    assert len(ns.read(0)) == 512


def test_commands_that_go_out_together_each_have_their_own_place(ns):
    ns.write_zeroes(0, blocks=128)
    ns.run_load(count=100, size=512, write_fraction=1, lba=3)
    data = ns.read(0, blocks=128)
    assert [lba for lba in range(128) if data[lba * 512 :][:512] != bytes(512)] == [*range(3, 103)]


def test_a_load_stays_inside_its_range(ns):
    ns.write_zeroes(0, blocks=64)
    ns.run_load(count=40, size=1024, write_fraction=1, random=True, lba=10, blocks=9)
    data = ns.read(0, blocks=64)
    assert [lba for lba in range(64) if any(data[lba * 512 :][:512])] == list(range(10, 18))


def test_a_load_ends_after_its_duration_or_when_progress_says_so(ns):
    assert 0.1 <= ns.run_load(duration=0.1, depth=2).seconds < 5
    seen = []
    load = ns.run_load(duration=60, depth=2, progress=lambda so_far: seen.append(so_far) or False)
    [report] = seen
    assert 0 < report.completed <= load.completed == report.submitted


def test_verification_names_corrupt_stale_and_misplaced_blocks(ns):
    options = {"count": 2, "write_fraction": 1, "lba": 100, "blocks": 16, "verify": True}
    ns.run_load(**options)
    old = ns.read(101)
    load = ns.run_load(**options)
    assert load.verified_blocks == 16
    ns.write(101, old)
    ns.write(102, ns.read(110))
    damaged = bytearray(ns.read(103))
    damaged[300] ^= 1
    ns.write(103, damaged)

    with pytest.raises(nvme.VerificationError, match="block 101 is stale") as caught:
        ns.verify(load)
    assert [(bad.lba, bad.fault) for bad in caught.value.bad_blocks] == [
        (101, BlockFault.STALE),
        (102, BlockFault.MISPLACED),
        (103, BlockFault.CORRUPT),
    ]
    reading = ns.run_load(count=2, lba=100, verify=True, check=False)
    assert [bad.lba for bad in reading.bad_blocks] == [102, 103]


def test_a_failed_command_stops_the_load_and_is_named(target, ctrl):
    added = target.add_namespace(size=1 << 20)
    gone = ctrl.namespace(added.nsid)
    target.remove_namespace(added)
    load = gone.run_load(count=1000, depth=4, lba=16, check=False)
    assert (load.submitted, load.completed, load.failed, load.lost) == (4, 0, 4, 0)
    assert str(load.error).startswith("Read (namespace 2, LBA 16, 8 blocks) failed on I/O queue 1")
    assert ctrl.connected


def test_a_load_has_its_queue_to_itself(ns):
    def intrude(_):
        with pytest.raises(rdmapy.QueueFull, match="a load is using it"):
            ns.submit_read(0, queue_id=1)
        waiting.append(threads.submit(ns.read, 0, queue_id=1))
        assert not wait(waiting, timeout=0.5).done
        return False

    waiting, earlier = [], ns.submit_read(0, queue_id=1)
    with ThreadPoolExecutor() as threads:
        ns.run_load(duration=20, depth=2, progress=intrude)
        assert earlier.done
        assert [len(read.result()) for read in waiting] == [512]
