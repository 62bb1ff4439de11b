"""BufferCache."""

import mmap
import random

import pytest

from rdmapy import Access, BufferCache, RegistrationError
from tests.support.keys import assert_refused, read
from tests.support.verbs import SOON

PAGE = mmap.PAGESIZE


def cache_of(rig, **options):
    return rig.keep(BufferCache(rig.pd, **options))


def test_lengths_of_one_class_share_a_registration(rig):
    cache = cache_of(rig)
    keys = set()
    for size in (300_000, 262_145, 327_680):
        with cache.acquire(size) as buffer:
            assert len(buffer) == len(buffer.view) == size
            keys.add(buffer.lkey)
    assert len(keys) == 1
    assert (cache.stats.hits, cache.stats.misses, cache.stats.idle_bytes) == (2, 1, 327_680)

    for size in (262_144, 327_681):
        cache.acquire(size).release()
    assert cache.stats.misses == 3


def test_a_class_is_at_most_a_quarter_larger_than_its_lengths(rig):
    round_up = cache_of(rig)._shelf.round_up
    assert round_up(1) == round_up(PAGE) == PAGE
    for size in (n + step for bits in range(17, 63) for n in [1 << bits] for step in (-1, 0, 1)):
        assert size <= round_up(size) == round_up(round_up(size)) <= size + size // 4


def test_a_buffer_too_large_to_keep_does_not_push_the_others_out(rig):
    cache = cache_of(rig, max_idle_bytes=2 * PAGE)
    cache.acquire(PAGE).release()
    cache.acquire(3 * PAGE).release()
    assert (cache.stats.idle_bytes, cache.stats.evictions) == (PAGE, 1)


def test_clear_deregisters_idle_buffers_now_and_busy_ones_on_release(rig):
    cache = cache_of(rig, access=Access.REMOTE_READ)
    with cache.acquire(8) as busy:
        cache.acquire(8).release()
        cache.clear()
        assert (cache.stats.entries, cache.stats.idle_bytes) == (1, 0)
        remote = busy.remote
        assert read(rig, remote) == bytes(8)
    assert (cache.stats.entries, cache.stats.evictions) == (0, 2)
    assert_refused(read, rig, remote)


def test_a_buffer_with_work_in_flight_is_neither_reused_nor_evicted(rig):
    cache = cache_of(rig, max_idle_bytes=0)
    with cache.acquire(100) as buffer:
        address, view, receive = buffer.address, buffer.view, rig.b.post_recv(buffer)
    with cache.acquire(100) as other:
        assert other.address != address
        other.view[:4] = b"late"
        rig.a.post_send(other)
        receive.wait(timeout=SOON)
        assert bytes(view[:4]) == b"late"
        assert cache.stats.evictions == 1


def test_bad_sizes_are_refused_even_when_a_buffer_is_idle(rig):
    cache = cache_of(rig)
    cache.acquire(1).release()
    for error, size in (
        (ValueError, 0),
        (ValueError, -1),
        (ValueError, 1 << 64),
        (TypeError, 1.0),
        (TypeError, None),
        (RegistrationError, (1 << 63) - 1),
    ):
        with pytest.raises(error):
            cache.acquire(size)
    assert (cache.stats.hits, cache.stats.misses, cache.stats.busy_bytes) == (0, 1, 0)


def test_limits_and_counters_follow_a_model(rig):
    limit, chance = 10 * PAGE, random.Random(4)
    cache = cache_of(rig, max_idle_bytes=limit)
    idle, busy = [], []  # (class, address), oldest first; (class, buffer)
    hits = misses = evictions = 0
    for _ in range(500):
        if chance.random() < 0.55 - len(busy) / 50:
            size = chance.choice((1, 2, 3, 4, 7)) * PAGE
            buffer = cache.acquire(size - chance.randrange(100))
            busy.append((size, buffer))
            if fitting := [entry for entry in idle if entry[0] == size]:
                assert buffer.address == fitting[-1][1]
                idle.remove(fitting[-1])
            hits, misses = hits + bool(fitting), misses + (not fitting)
        elif busy:
            size, buffer = busy.pop(chance.randrange(len(busy)))
            idle.append((size, buffer.address))
            buffer.release()
            while sum(size for size, _ in idle) > limit:
                del idle[0]
                evictions += 1
        assert vars(cache.stats) == {
            "hits": hits,
            "misses": misses,
            "evictions": evictions,
            "entries": len(idle) + len(busy),
            "idle_bytes": sum(size for size, _ in idle),
            "busy_bytes": sum(size for size, _ in busy),
        }
        assert len(cache._handle.children) == len(idle) + len(busy)
    assert min(hits, misses, evictions) > 20
    cache.close()
