"""FastRegPool. `rig.b` maps, and `rig.a` is its peer."""

import dataclasses
import mmap

import pytest

from rdmapy import (
    Access,
    BufferPool,
    ClosedError,
    CompletionError,
    FastRegPool,
    PoolExhausted,
    ProtocolError,
    QPState,
    QPType,
    QueueFull,
    TimedOut,
)
from tests.support.capabilities import needing
from tests.support.keys import assert_refused, invalidate_from_peer, is_resizable, read, write
from tests.support.processes import wait_until
from tests.support.resources import no_leaks
from tests.support.verbs import SOON, Task

READ, WRITE = Access.REMOTE_READ, Access.REMOTE_WRITE


@pytest.fixture(params=[needing("windows", True), False], ids=["windows", "registrations"])
def fast(rig, request):
    """Both ways of making keys, which promise the same."""
    pool = rig.keep(FastRegPool(rig.b, count=2, cache_objects=True, use_windows=request.param))
    assert pool.uses_windows == request.param
    return pool


@pytest.fixture
def windows(rig):
    return rig.keep(FastRegPool(rig.b, count=2, cache_objects=True))


def test_a_released_key_is_refused_even_when_the_memory_is_mapped_again(rig, fast):
    data = bytearray(b"secret")
    with fast.map(data, READ) as mapping:
        stale = mapping.remote
        assert read(rig, stale) == b"secret"
    with fast.map(data, READ) as mapping:
        assert mapping.remote.address == stale.address
        assert_refused(read, rig, stale)


@pytest.mark.parametrize(
    ("kind", "shift"), [("buffer", -1), ("buffer", 1), ("object", -1), ("object", 1), ("bounce", 1)]
)
def test_a_live_key_does_not_reach_outside_its_range(rig, fast, kind, shift):
    data = bytearray(64)
    whole = (
        rig.keep(rig.pd.register(data, Access.MW_BIND)) if kind == "buffer" else memoryview(data)
    )
    fast.map(whole, WRITE).release()  # so that a larger registration is there
    segments = [whole[24:32], whole[16:24]] if kind == "bounce" else whole[16:32]
    with fast.map(segments, WRITE) as mapping:
        write(rig, mapping.remote, b"i" * 16)
        outside = dataclasses.replace(mapping.remote, address=mapping.address + shift)
        assert_refused(write, rig, outside, b"o" * 16)
    assert data == bytes(16) + b"i" * 16 + bytes(32)


@pytest.mark.needs("windows")
def test_an_adapter_that_checks_ranges_maps_any_part_without_registering(rig, monkeypatch):
    monkeypatch.setattr("rdmapy.buffers.placement.checks_window_range", lambda pd: True)
    region = rig.buffer(range(64), Access.MW_BIND)
    with FastRegPool(rig.b) as fast:
        for start in range(3):
            with fast.map(region[start : start + 2], READ) as mapping:
                assert read(rig, mapping.remote) == bytes([start, start + 1])
        assert (fast.stats.hits, fast.stats.misses) == (3, 0)


def test_a_key_has_only_the_access_asked_for(rig, fast):
    with fast.map(bytearray(4), READ) as mapping:
        assert_refused(write, rig, mapping.remote, b"x")


def test_release_revokes_even_with_local_work_in_flight(rig, fast):
    with fast.map(bytearray(4), READ) as mapping:
        remote = mapping.remote
        rig.b.post_recv(mapping)
    assert fast.stats.in_use == 1
    assert_refused(read, rig, remote)


def test_scattered_data_arrives_right_both_ways(rig, fast):
    header, payload, tail = bytearray(b"head"), bytearray(range(250)) * 40, rig.buffer(b"tail")
    with fast.map([b"fixed", header, b"", payload, tail], READ) as mapping:
        assert mapping.bounced
        assert read(rig, mapping.remote) == b"fixedhead" + payload + b"tail"
        header[:] = b"mine"
    assert header == b"mine"

    incoming = bytes(reversed(range(250))) * 40
    with fast.map((header, payload, tail), WRITE) as mapping:
        write(rig, mapping.remote, b"HEAD" + incoming + b"TAIL")
        assert header == b"mine"
    assert (header, payload, tail.view) == (b"HEAD", incoming, b"TAIL")
    assert is_resizable(header)
    assert fast.stats.bounces == 2


def test_what_the_peer_leaves_unwritten_in_a_bounce_stays_as_it_was(rig, windows):
    windows.map([b"someone", b"else's"], READ).release()
    first, second = bytearray(b"abcd"), bytearray(b"efgh")
    with windows.map([first, second], WRITE) as mapping:
        write(rig, mapping[3:5].remote, b"XY")
    assert (first, second) == (b"abcX", b"Yfgh")


def test_segments_that_touch_are_mapped_in_place(rig, fast):
    for whole in (memoryview(bytearray(12)), rig.buffer(12, Access.MW_BIND), rig.buffer(12)):
        view = getattr(whole, "view", whole)
        with fast.map([whole[2:5], whole[0:0], whole[5:10]], WRITE) as mapping:
            assert not mapping.bounced
            write(rig, mapping.remote, b"in place")
            assert view == b"\0\0in place\0\0"
        for segments in ([whole[2:4], whole[5:10]], [whole[5:10], whole[2:5]]):
            with fast.map(segments, READ) as mapping:
                assert mapping.bounced
                parts = [getattr(part, "view", part) for part in segments]
                assert read(rig, mapping.remote) == b"".join(parts)


def test_read_only_memory_can_be_mapped_for_reading(rig, fast):
    with fast.map(b"constant", READ) as mapping:
        assert (read(rig, mapping.remote), mapping.bounced) == (b"constant", False)
    with fast.map(mmap.mmap(-1, 8, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ), READ) as mapping:
        assert read(rig, mapping.remote) == bytes(8)


@pytest.mark.needs("atomics")
def test_an_atomic_on_a_mapping_reaches_the_memory(rig, windows):
    counter = mmap.mmap(-1, 8)
    with windows.map(counter, Access.REMOTE_ATOMIC) as mapping:
        rig.a.post_fetch_add(rig.buffer(8), mapping.remote, 5).wait(timeout=SOON)
    assert memoryview(counter).cast("Q")[0] == 5


@pytest.mark.needs("windows")
def test_a_warm_pool_registers_nothing_and_gives_a_fresh_key_each_time(rig, windows):
    kinds = (bytearray(64), [b"a", b"b"], rig.buffer(64, Access.MW_BIND), rig.buffer(64))
    keys = []
    for _ in range(5):
        for memory in kinds:
            with windows.map(memory, READ) as mapping:
                keys.append((mapping.lkey, mapping.rkey))
    lkeys, rkeys = map(set, zip(*keys, strict=True))
    assert (len(lkeys), len(rkeys)) == (4, 20)
    assert (windows.stats.hits, windows.stats.misses) == (17, 3)
    assert rig.cq.poll() == []


@pytest.mark.needs("windows")
def test_the_peers_invalidation_is_recognised_and_its_window_is_reused(rig, windows):
    keys = []
    for _ in range(3):
        first, second = bytearray(1), bytearray(1)
        with windows.map([first, second], WRITE) as mapping:
            keys.append(mapping.rkey)
            remote = mapping.remote
            write(rig, remote, b"ok")
            assert not mapping.invalidated
            receive = invalidate_from_peer(rig, mapping.rkey)
            assert mapping.invalidated
            assert mapping.check_invalidation(receive)
        assert first + second == b"ok"
    assert (len(set(keys)), len({key >> 8 for key in keys})) == (3, 1)
    assert windows.stats.remote_invalidations == 3
    assert_refused(write, rig, remote, b"no")


@pytest.mark.needs("windows")
def test_a_reply_that_invalidates_another_key_is_a_protocol_error(rig, windows):
    with windows.map(b"one", READ) as one, windows.map(b"two", READ) as two:
        receive = invalidate_from_peer(rig, two.rkey).wait(timeout=SOON)
        with pytest.raises(ProtocolError, match=f"{two.rkey:#x}.*{one.rkey:#x}"):
            one.check_invalidation(receive)
        assert (one.invalidated, two.invalidated) == (False, True)
        assert read(rig, one.remote) == b"one"

        plain = rig.b.post_recv(rig.buffer(1))
        rig.a.post_send(rig.buffer(1))
        assert not one.check_invalidation(plain.wait(timeout=SOON))


def test_a_key_may_follow_its_bind_on_the_same_queue_pair_without_a_wait(rig, windows):
    receive = rig.a.post_recv(rig.buffer(24))
    mapping, _ = windows._start(b"quick", READ)
    with mapping:
        rig.b.post_send(rig.buffer(mapping.remote.pack()))
        remote = type(mapping.remote).unpack(receive.wait(timeout=SOON).data)
        assert read(rig, remote) == b"quick"


def test_an_object_stays_registered_until_it_is_evicted(rig, fast):
    data = bytearray(8)
    for let_go in (lambda: fast.evict(data), fast.clear, fast.close):
        with fast.map([memoryview(data)[:4], memoryview(data)[4:]], READ) as mapping:
            pass
        assert not is_resizable(data)
        let_go()
        assert is_resizable(data)
        assert mapping.closed


@pytest.mark.parametrize("options", [{}, {"cache_objects": True, "max_bytes": 0}])
def test_an_object_is_not_kept_unasked_or_without_room(rig, options):
    data = bytearray(8)
    with FastRegPool(rig.b, **options) as fast:
        fast.map(data, WRITE).release()
        assert is_resizable(data)


def test_closing_a_buffer_revokes_its_mapping_and_frees_its_memory(rig, fast):
    data = bytearray(8)
    with rig.pd.register(data) as buffer:
        mapping = fast.map(buffer[:4], READ)
        remote = mapping.remote
    assert mapping.closed
    assert is_resizable(data)
    assert_refused(read, rig, remote)


def test_closing_a_buffer_ends_the_registrations_made_for_its_parts(rig, windows):
    data = bytearray(8)
    with no_leaks(), rig.pd.register(data, Access.MW_BIND) as buffer:
        for part in (buffer[:4], buffer[4:], buffer[:4]):
            windows.map(part, READ).release()
    assert is_resizable(data)


def test_a_pool_slot_is_not_reused_under_a_live_key(rig, windows):
    with BufferPool(rig.pd, size=8, count=1, access=Access.MW_BIND) as pool:
        with pool.acquire() as slot:
            mapping = windows.map(slot, WRITE)
            remote = mapping.remote
        with pool.acquire():
            assert_refused(write, rig, remote, b"late")


def test_closing_the_queue_pair_ends_the_mappings_and_keeps_what_arrived(rig, fast):
    first, second = bytearray(1), bytearray(1)
    mapping = fast.map([first, second], WRITE)
    write(rig, mapping.remote, b"ok")
    receive = rig.b.post_recv(mapping)
    rig.b.close()
    assert (mapping.closed, fast.closed, receive.done) == (True, True, True)
    assert first + second == b"ok"
    with pytest.raises(ClosedError):
        fast.map(first, READ)


def test_a_full_pool_raises_or_waits(rig, windows, monkeypatch):
    monkeypatch.setattr("rdmapy._base.waiting.LONGEST_SLEEP", 60)
    with windows.map(b"1", READ), windows.map(b"2", READ) as second:
        with pytest.raises(PoolExhausted, match="all 2 mappings"):
            windows.map(b"3", READ, timeout=0.01)
        task = Task(windows.map, b"3", READ, timeout=None)
        wait_until(lambda: windows._slots.sleepers)
        second.release()
        with task.result() as third:
            assert read(rig, third.remote) == b"3"


@pytest.mark.needs("windows")
def test_a_bind_that_times_out_harms_neither_the_queue_pair_nor_the_memory(rig, windows):
    stuck = rig.b.post_send(rig.buffer(1))  # the peer has no receive
    for _ in range(8):
        rig.b.post_write(
            rig.buffer(1 << 18), rig.buffer(1 << 18).remote
        )  # more than may be unacked
    first, second = bytearray(b"a"), bytearray(b"b")
    with pytest.raises(TimedOut):
        windows.map([first, second], WRITE, bind_timeout=0.05)
    first[:] = b"newer"

    rig.a.post_recv(rig.buffer(1))
    stuck.wait(timeout=SOON)
    with windows.map(b"next", READ) as mapping:
        assert read(rig, mapping.remote) == b"next"
    assert (first, windows.stats.in_use) == (b"newer", 0)


@pytest.mark.needs("windows")
def test_a_refused_or_failed_bind_loses_no_slot(rig):
    qp, _ = rig.pair(max_send_wr=1)
    with FastRegPool(qp, count=1, max_bytes=0) as fast:
        data = bytearray(8)
        qp.post_send(rig.buffer(1))  # the peer has no receive
        with pytest.raises(QueueFull):
            fast.map(data, WRITE)
        qp.modify(state=QPState.ERROR)
        rig.cq.wait(timeout=SOON)
        with pytest.raises(CompletionError):
            fast.map(data, WRITE)
        assert fast.stats.in_use == 0
        assert is_resizable(data)


@pytest.mark.needs("datagrams")
def test_bad_arguments_are_refused_and_lose_no_slot(rig, fast):
    data, closed = bytearray(8), rig.buffer(8)
    bare = rig.keep(rig.pd.register_address(rig.buffer(8).address, 8))
    closed.close()
    for error, memory, access in (
        (ValueError, [], READ),
        (ValueError, [b"", bytearray()], READ),
        (ValueError, data, Access.NONE),
        (ValueError, data, READ | Access.MW_BIND),
        (ValueError, [data, b"read-only"], WRITE),
        (ValueError, rig.keep(rig.pd.register(b"read-only")), WRITE),
        (ValueError, bare, READ),
        (TypeError, [data, "text"], READ),
        (ClosedError, closed, READ),
    ):
        with pytest.raises(error):
            fast.map(memory, access)
        assert is_resizable(data)
    assert not any(vars(fast.stats).values())
    with pytest.raises(ValueError, match="UD"):
        FastRegPool(rig.qp(QPType.UD))
