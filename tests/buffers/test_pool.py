"""BufferPool."""

import time

import pytest

from rdmapy import Access, BufferPool, ClosedError, PoolExhausted, RegistrationError
from tests.support.keys import assert_refused, read
from tests.support.processes import wait_until
from tests.support.verbs import SOON, Task


def pool_of(rig, count, size=64, **options):
    return rig.keep(BufferPool(rig.pd, size=size, count=count, **options))


def waiter(pool):
    task = Task(pool.acquire, timeout=None)
    wait_until(lambda: pool._shelf.sleepers)
    return task


def test_slots_lie_apart_and_aligned_in_one_region(rig):
    pool = pool_of(rig, 5, size=13)
    buffers = [rig.keep(pool.acquire()) for _ in range(5)]
    for number, buffer in enumerate(buffers):
        buffer.view[:] = bytes([number]) * 13

    assert [bytes(buffer.view) for buffer in buffers] == [bytes([n]) * 13 for n in range(5)]
    assert len({buffer.lkey for buffer in buffers}) == 1
    assert all(buffer.address % 8 == 0 for buffer in buffers)
    assert (pool.size, pool.count) == (13, 5)


def test_the_slot_freed_last_is_reused_first(rig):
    pool = pool_of(rig, 4)
    buffers = [pool.acquire() for _ in range(3)]
    addresses = [buffer.address for buffer in buffers]
    for place in (1, 2, 0):
        buffers[place].release()

    again = [rig.keep(pool.acquire()).address for _ in range(3)]
    assert again == [addresses[0], addresses[2], addresses[1]]


def test_an_empty_pool_raises_at_once_or_after_the_timeout(rig):
    pool = pool_of(rig, 1)
    with pool.acquire():
        with pytest.raises(PoolExhausted, match="all 1 buffers of 64 bytes are in use"):
            pool.acquire()
        start = time.monotonic()
        with pytest.raises(PoolExhausted):
            pool.acquire(timeout=0.05)
        assert time.monotonic() - start >= 0.05
        assert vars(pool.stats) == {"hits": 1, "misses": 2, "free": 0, "in_use": 1}
    assert (pool.stats.free, pool.stats.in_use) == (1, 0)


@pytest.mark.concurrency
def test_a_release_or_a_close_wakes_a_waiter(rig, monkeypatch):
    monkeypatch.setattr("rdmapy._base.waiting.LONGEST_SLEEP", 60)
    pool = pool_of(rig, 1)
    buffer = pool.acquire()
    address, task = buffer.address, waiter(pool)
    buffer.release()
    assert rig.keep(task.result()).address == address

    task = waiter(pool)
    pool.close()
    with pytest.raises(ClosedError, match="buffer pool is closed"):
        task.result()


def test_a_slot_with_work_in_flight_comes_back_when_that_has_finished(rig):
    pool = pool_of(rig, 1)
    with pool.acquire() as buffer:
        receive = rig.b.post_recv(buffer[:8])
    with pytest.raises(PoolExhausted, match="1 of them released but with work in flight"):
        pool.acquire()

    task = waiter(pool)
    rig.a.post_send(rig.buffer(b"late"))  # nobody waits for either end of this
    with task.result() as again:
        assert bytes(again.view[:4]) == b"late"
    assert receive.status == 0


def test_a_closed_pool_keeps_its_memory_until_work_in_flight_has_finished(rig):
    pool = pool_of(rig, 2)
    buffer = pool.acquire()
    view, receive = buffer.view, rig.b.post_recv(buffer)
    pool.close()
    assert buffer.closed

    rig.a.post_send(rig.buffer(b"late"))
    receive.wait(timeout=SOON)
    assert bytes(view[:4]) == b"late"
    assert not pool._handle.children


def test_there_is_remote_access_only_if_it_was_asked_for(rig):
    with pool_of(rig, 1, access=Access.REMOTE_READ).acquire() as buffer:
        buffer.view[:2] = b"hi"
        assert read(rig, buffer[:2].remote) == b"hi"
    with pool_of(rig, 1).acquire() as buffer:
        assert_refused(read, rig, buffer.remote)


def test_bad_arguments_are_refused_and_leave_nothing_behind(rig):
    before = set(rig.pd._handle.children)
    for error, options in (
        (ValueError, {"size": 0, "count": 1}),
        (ValueError, {"size": 1, "count": -1}),
        (TypeError, {"size": 1.5, "count": 1}),
        (ValueError, {"size": 1, "count": 1, "access": 1 << 30}),
        (RegistrationError, {"size": 1 << 62, "count": 1 << 62}),
    ):
        with pytest.raises(error):
            BufferPool(rig.pd, **options)
    with pytest.raises(TypeError, match="pd must be a ProtectionDomain"):
        BufferPool(rig.cq, size=1, count=1)
    assert set(rig.pd._handle.children) == before
    with pytest.raises(ValueError, match="timeout"):
        pool_of(rig, 1).acquire(timeout=-1)
