"""RegistrationCache."""

import array
import collections
import ctypes
import mmap
import random
import weakref

import pytest

from rdmapy import Access, RegistrationCache
from tests.support.keys import assert_refused, is_resizable, read, write
from tests.support.verbs import SOON

READ, WRITE = Access.REMOTE_READ, Access.REMOTE_WRITE


def cache_of(rig, **options):
    return rig.keep(RegistrationCache(rig.pd, **options))


def hits(cache, memory, access=Access.NONE):
    before = cache.stats.hits
    cache.acquire(memory, access).release()
    return cache.stats.hits > before


def test_a_covered_part_of_the_same_object_hits_and_is_just_that_part(rig):
    cache, data = cache_of(rig), bytearray(range(100))
    assert not hits(cache, memoryview(data)[10:50], READ)
    with cache.acquire(memoryview(data)[20:30], READ) as part:
        assert read(rig, part.remote) == bytes(part.view) == bytes(range(20, 30))
    assert cache.stats.hits == 1
    assert not hits(cache, memoryview(data)[9:20], READ)
    assert not hits(cache, memoryview(data)[40:51], READ)


def test_a_larger_entry_replaces_those_inside_it(rig):
    cache, data = cache_of(rig), bytearray(100)
    cache.acquire(memoryview(data)[:10]).release()
    with cache.acquire(memoryview(data)[20:30]) as busy:
        assert not hits(cache, data)
        assert hits(cache, memoryview(data)[25:35])
        assert len(busy) == 10
    assert (cache.stats.entries, cache.stats.idle_bytes) == (1, 100)


def test_a_hit_needs_exactly_the_same_access(rig):
    cache, data = cache_of(rig), bytearray(8)
    assert not hits(cache, data, READ | WRITE)
    assert hits(cache, data, READ | WRITE | Access.LOCAL_WRITE)
    with cache.acquire(data, READ) as buffer:
        assert_refused(write, rig, buffer.remote, b"x")
    assert data == bytes(8)


def test_a_read_only_view_never_gets_a_writable_entry(rig):
    cache, data = cache_of(rig), bytearray(8)
    frozen = memoryview(data).toreadonly()
    assert not hits(cache, data)
    assert not hits(cache, data, WRITE)
    with cache.acquire(frozen) as buffer:
        assert buffer.view.readonly
    for access in (WRITE, Access.LOCAL_WRITE):
        with pytest.raises(ValueError, match="read-only"):
            cache.acquire(frozen, access)


def test_another_object_at_the_same_address_misses(rig):
    cache, pages = cache_of(rig), mmap.mmap(-1, 64)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    assert not hits(cache, pages)
    assert not hits(cache, (ctypes.c_char * 64).from_address(address))


def test_an_object_that_has_moved_misses_and_loses_its_old_entry(rig):
    cache, data = cache_of(rig), (ctypes.c_char * 64)()
    cache.acquire(data, READ).release()
    ctypes.resize(data, 1 << 18)  # which ignores exports
    data[:3] = b"new"
    with cache.acquire(data, READ) as buffer:
        assert read(rig, buffer[:3].remote) == b"new"
    assert (cache.stats.hits, cache.stats.entries) == (0, 1)


def test_a_numpy_view_counts_as_its_base(rig):
    import numpy

    cache, base = cache_of(rig), numpy.arange(64, dtype="u2")
    assert not hits(cache, base.reshape(8, 8), READ)
    with cache.acquire(base[4:6], READ) as part:
        assert read(rig, part.remote) == base[4:6].tobytes()
    assert cache.stats.hits == 1
    with pytest.raises(ValueError, match="not contiguous"):
        cache.acquire(base.reshape(8, 8).T, READ)
    cache.evict(base[::2])
    assert cache.stats.entries == 0


def test_an_entry_holds_its_object_until_it_is_evicted(rig):
    cache, data = cache_of(rig), array.array("B", bytes(8))
    with cache.acquire(data, READ) as buffer:
        remote = buffer.remote
    cache.acquire(memoryview(data)[:4]).release()
    assert not is_resizable(data)

    cache.evict(data)
    assert is_resizable(data)
    alive = weakref.ref(data)
    del data
    assert alive() is None
    assert_refused(read, rig, remote)


def test_a_busy_entry_is_evicted_when_its_last_user_has_finished(rig):
    cache, data = cache_of(rig), bytearray(4)
    first, second = cache.acquire(data), cache.acquire(data)
    assert first.lkey == second.lkey
    receive = rig.b.post_recv(second)
    cache.evict(data)
    first.release()
    second.release()
    assert not is_resizable(data)

    rig.a.post_send(rig.buffer(b"late"))
    receive.wait(timeout=SOON)
    assert data == b"late"
    assert is_resizable(data)


@pytest.mark.parametrize("limit", ["max_bytes", "max_entries"])
def test_a_limit_of_zero_turns_caching_off(rig, limit):
    cache, data = cache_of(rig, **{limit: 0}), bytearray(8)
    with cache.acquire(data):
        assert not hits(cache, data)
    assert is_resizable(data)
    assert cache.stats.entries == 0


def test_bad_memory_is_refused_even_if_its_object_is_cached(rig):
    cache, data = cache_of(rig), bytearray(8)
    cache.acquire(data).release()
    for error, arguments in (
        (ValueError, [memoryview(data)[::2]]),
        (ValueError, [memoryview(data)[2:2]]),
        (ValueError, [data, 1 << 32]),
        (ValueError, [data, -1]),
        (TypeError, [data, "read"]),
        (TypeError, ["text"]),
        (TypeError, [(ctypes.py_object * 2)()]),
    ):
        with pytest.raises(error):
            cache.acquire(*arguments)
    assert (cache.stats.hits, cache.stats.entries, cache.stats.busy_bytes) == (0, 1, 0)


def test_memory_that_comes_back_at_the_same_address_never_delivers_stale_bytes(rig):
    cache, arrived = cache_of(rig, max_entries=2), rig.buffer(4)
    remote, addresses = arrived.remote, set()
    for number in range(2000):
        pages = mmap.mmap(-1, mmap.PAGESIZE)  # unmapped when it is evicted
        pages[:4] = stamp = number.to_bytes(4, "big")
        with cache.acquire(memoryview(pages)[:4]) as buffer:
            addresses.add(buffer.address)
            rig.a.post_write(buffer, remote).wait(timeout=SOON)
        assert arrived.view == stamp
    assert len(addresses) < 100
    assert cache.stats.hits == 0


def test_limits_and_counters_follow_a_model(rig):
    max_bytes, max_entries, chance = 3000, 6, random.Random(4)
    cache = cache_of(rig, max_bytes=max_bytes, max_entries=max_entries)
    objects = [bytearray(chance.choice((50, 100, 900))) for _ in range(8)]
    users, idle, held = collections.Counter(), [], []  # by (object, access); oldest first
    counts = {"hits": 0, "misses": 0, "evictions": 0}

    def size(keys):
        return sum(len(objects[number]) for number, _ in keys)

    for _ in range(500):
        if chance.random() < 0.6 - len(held) / 25:
            key = chance.randrange(8), chance.choice((READ, WRITE))
            held.append((key, cache.acquire(objects[key[0]], key[1])))
            counts["hits" if key in users else "misses"] += 1
            users[key] += 1
            idle = [other for other in idle if other != key]
        elif held:
            key, buffer = held.pop(chance.randrange(len(held)))
            buffer.release()
            users[key] -= 1
            idle += [] if users[key] else [key]
        while idle and (size(users) > max_bytes or len(users) > max_entries):
            del users[idle.pop(0)]
            counts["evictions"] += 1
        assert vars(cache.stats) == {
            **counts,
            "entries": len(users),
            "idle_bytes": size(idle),
            "busy_bytes": size(users) - size(idle),
        }
        cached = {number for number, _ in users}
        assert [not is_resizable(data) for data in objects] == [n in cached for n in range(8)]
    assert min(counts.values()) > 20
    cache.close()
