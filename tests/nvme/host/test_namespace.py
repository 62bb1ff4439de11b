import array
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import rdmapy
from rdmapy import Access, lab, nvme
from tests.support.processes import NOBODY, run_python

pytestmark = pytest.mark.lab_only


def connect(target, **options):
    return nvme.connect(target.address, subsystem=target.subsystem, **options)


def test_any_buffer_can_be_written_and_read_into(ns):
    numbers = array.array("I", range(256))
    ns.write(0, numbers)
    with mmap.mmap(-1, 1024) as pages:  # closing fails if the memory is still registered
        ns.read_into(0, pages)
        assert pages[:] == numbers.tobytes()
    large = bytearray(os.urandom(128 << 10))
    ns.write(8, large, force_unit_access=True)
    assert ns.read(8, blocks=256) == large
    large.clear()


def test_a_buffer_with_the_right_access_is_used_under_its_own_key(ctrl):
    ns = ctrl.namespace(1)
    with ctrl.pd.allocate(16384, Access.REMOTE_READ) as buffer:
        buffer.view[:8192] = data = os.urandom(8192)
        written = ns.submit_write(0, buffer[:8192]).wait()
        read = ns.submit_read_into(0, buffer[8192:]).wait()
        assert buffer.view[8192:] == data
        assert written.command.sgl.rkey == buffer.rkey != read.command.sgl.rkey


def test_zeroed_and_deallocated_blocks_read_as_zeros(ns):
    ns.write(0, b"\xff" * 16384)
    ns.write_zeroes(1, blocks=2)
    ns.deallocate(16, blocks=8)
    ones = b"\xff" * 512
    assert ns.read(0, blocks=32) == ones + bytes(1024) + ones * 13 + bytes(4096) + ones * 8


def test_write_zeroes_is_split_where_its_count_runs_out(ns):
    ns.write(65535, b"\xff" * 1536)
    ns.write_zeroes(0, blocks=65537, deallocate=True)
    assert ns.read(65535, blocks=3) == bytes(1024) + b"\xff" * 512


def test_compare_is_sent_and_the_kernel_does_not_have_it(ns):
    with pytest.raises(nvme.CommandError, match=r"Compare \(namespace 1, LBA 4.*invalid opcode"):
        ns.compare(4, bytes(512))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda ns: ns.read(ns.blocks), ValueError, "lba must be from 0 to 131071"),
        (lambda ns: ns.read(ns.blocks - 1, blocks=2), ValueError, "blocks must be from 1 to 1"),
        (lambda ns: ns.read(0, queue_id=2), ValueError, "queue_id"),
        (lambda ns: ns.read(0, timeout=-1), ValueError, "timeout"),
        (lambda ns: ns.write(0, bytes(513)), ValueError, "whole blocks of 512"),
        (lambda ns: ns.write(0, b""), ValueError, "whole blocks of 512"),
        (lambda ns: ns.write(0, "text"), TypeError, "data must be bytes"),
        (lambda ns: ns.read_into(0, bytes(512)), ValueError, "read-only"),
        (lambda ns: ns.submit_read(0, blocks=2049), ValueError, "what one command moves"),
        (lambda ns: ns.run_load(), ValueError, "a count, a duration or both"),
        (lambda ns: ns.run_load(count=1, size=1000), ValueError, "whole blocks"),
        (lambda ns: ns.run_load(count=1, depth=33), ValueError, "the depth of the queue"),
        (lambda ns: ns.run_load(count=1, blocks=7), ValueError, "does not fit"),
        (lambda ns: ns.run_load(count=1, write_fraction=50), ValueError, "from 0 to 1"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_sent(ns, call, kind, words):
    with pytest.raises(kind, match=words):
        call(ns)


@pytest.mark.needs("windows")
def test_each_io_can_have_a_key_that_the_target_invalidates(target):
    with connect(target, remote_invalidation=True, in_capsule=False) as ctrl:
        ns, into = ctrl.namespace(1), bytearray(128 << 10)
        ns.write(0, data := os.urandom(len(into)))
        requests = [
            ns.submit_write(0, data[:512]).wait(),
            ns.submit_read(0).wait(),
            ns.submit_read_into(0, into).wait(),
        ]
        assert (requests[1].data, into) == (data[:512], data)
        into.clear()
        assert {request.command.sgl.type for request in requests} == {0x4F}
        assert len({request.command.sgl.rkey for request in requests}) == 3
        pool, _ = ctrl.io_queues[0]._core.lender._fresh_keys
        assert (pool.stats.remote_invalidations, pool.stats.in_use) == (4, 0)


@pytest.mark.concurrency
def test_threads_share_a_queue_of_depth_one(target):
    with connect(target, queue_depth=1) as ctrl, ThreadPoolExecutor(4) as threads:
        ns = ctrl.namespace(1)

        def round_trip(lba):
            ns.write(lba, bytes([lba]) * 512)
            return ns.read(lba)[0]

        assert list(threads.map(round_trip, range(24))) == list(range(24))
        assert ctrl.io_queues[0].depth == 1


def test_a_long_transfer_fits_in_a_small_locked_memory_limit(target):
    script = f"""
    import encodings.idna, encodings.utf_8_sig, os, resource
    import rdmapy._native
    from rdmapy.nvme import connect

    resource.setrlimit(resource.RLIMIT_MEMLOCK, (3 << 19, 3 << 19))
    os.setuid({NOBODY})  # after the imports, which this user may be unable to read
    with connect({target.address!r}, subsystem={target.subsystem!r}) as ctrl:
        ns, data = ctrl.namespace(1), b"".join(bytes([n]) * (1 << 20) for n in range(1, 4))
        ns.write(0, data)
        print(ns.read(0, blocks=len(data) // 512) == data)
    """
    assert run_python(script, check=True).stdout == "True\n"


def test_a_pool_slot_is_not_lent_again_while_the_target_can_reach_it(ctrl):
    ns = ctrl.namespace(1)
    with rdmapy.BufferPool(ctrl.pd, size=8192, count=1) as pool:
        with pool.acquire() as buffer:
            request = ns.submit_write(0, buffer)
        assert pool.stats.free == 0
        request.wait()
        assert pool.stats.free == 1


@pytest.fixture
def stalled(rdma_link):
    """A namespace at the far end of a link that has just begun to drop everything."""
    with (
        lab.KernelTarget(rdma_link.b.address, 4440, subsystem="stalled") as target,
        connect(target, port=4440, queue_depth=2, keep_alive=None) as ctrl,
    ):
        ns = ctrl.namespace(1)
        ns.write(0, b"\xaa" * 512)
        rdma_link.b.set(loss=1)
        yield ctrl, ns
        rdma_link.set(loss=0)


def test_a_timeout_keeps_the_controller_unless_the_target_has_our_memory(stalled):
    ctrl, ns = stalled
    with pytest.raises(TimeoutError, match=r"Read \(namespace 1, LBA 0, 1 block\) got no answer"):
        ns.read(0, timeout=0.05)
    assert (ctrl.connected, ctrl.io_queues[0].outstanding) == (True, 1)

    into = bytearray(512)
    with pytest.raises(TimeoutError):
        ns.read_into(0, into, timeout=0.05)
    assert (ctrl.connected, ctrl.io_queues[0].outstanding) == (False, 0)
    into.clear()  # only possible once it is deregistered, which kills the key


def test_submitting_stops_at_the_depth_and_a_lost_controller_fails_all(stalled):
    ctrl, ns = stalled
    with ctrl.pd.allocate(512, Access.REMOTE_WRITE) as buffer:
        requests = [ns.submit_read(0), ns.submit_read_into(0, buffer)]
        with pytest.raises(rdmapy.QueueFull, match="2 are outstanding"):
            ns.submit_read(0)
        ctrl.disconnect()
        for request in requests:
            with pytest.raises(rdmapy.Disconnected, match=r"no answer on I/O queue 1.*\n.*reconn"):
                request.wait(timeout=0)
        assert buffer.view == bytes(512)
