"""Type 2 memory windows. `rig.b` binds them, and `rig.a` is its peer.

Invalidating a window that is not bound crashes Soft-RoCE's kernel, so a test of that guard first
makes sure that the window knows its state.
"""

import dataclasses
import itertools

import pytest

from rdmapy import Access, ClosedError, CompletionError, QPState, QPType, SendFlags
from tests.support.keys import assert_refused, invalidate_from_peer, is_resizable, read, write
from tests.support.resources import no_leaks
from tests.support.verbs import SOON

pytestmark = pytest.mark.needs("windows")

READ, WRITE = Access.REMOTE_READ, Access.REMOTE_WRITE


@pytest.fixture
def region(rig):
    return rig.buffer(range(64), Access.MW_BIND)


@pytest.fixture
def window(rig):
    return rig.keep(rig.pd.create_window())


def bind(rig, window, local, access=READ):
    rig.b.post_bind(window, local, access).wait(timeout=SOON)
    return window.remote


def test_a_window_opens_its_range_and_nothing_beyond_its_region(rig, window, region):
    assert not window.bound
    remote = bind(rig, window, region[60:])
    assert window.bound
    assert read(rig, remote) == bytes(range(60, 64))
    assert_refused(read, rig, dataclasses.replace(remote, length=5))


def test_a_window_has_only_its_own_access(rig, window, region):
    remote = bind(rig, window, region[:2], WRITE)
    write(rig, remote, b"hi")
    assert region.view[:3] == b"hi\2"
    assert_refused(read, rig, remote)


def test_a_window_is_bound_again_under_a_new_key_after_a_local_invalidation(rig, window, region):
    remotes = [bind(rig, window, region[:1])]
    for start in range(1, 4):
        rig.b.post_invalidate(window, flags=SendFlags.UNSIGNALED)
        assert not window.bound
        remotes.append(bind(rig, window, region[start : start + 1]))
        assert read(rig, remotes[-1]) == bytes([start])
    assert len({remote.rkey for remote in remotes}) == 4

    rig.b.post_invalidate(window).wait(timeout=SOON)
    assert_refused(read, rig, remotes[-1])


def test_the_peers_invalidation_unbinds_the_window(rig, window, region):
    stale = bind(rig, window, region)
    receive = invalidate_from_peer(rig, stale.rkey).wait(timeout=SOON)
    assert receive.invalidated_rkey == stale.rkey
    assert not window.bound
    with pytest.raises(ValueError, match="not bound"):
        rig.b.post_invalidate(window)

    assert read(rig, bind(rig, window, region[:2])) == b"\0\1"
    assert_refused(read, rig, stale)


def test_a_window_that_is_not_bound_has_no_key_and_is_never_invalidated(rig, window, region):
    assert not window.bound
    with pytest.raises(ValueError, match="not bound"):
        _ = window.remote
    with pytest.raises(ValueError, match="not bound"):
        rig.b.post_invalidate(window)

    bind(rig, window, region)
    rig.b.post_invalidate(window)
    assert not window.bound
    with pytest.raises(ValueError, match=r"not bound|being invalidated"):
        rig.b.post_invalidate(window)


def test_a_bound_window_belongs_to_its_queue_pair(rig, window, region):
    remote = bind(rig, window, region[:2])
    with pytest.raises(ValueError, match="still bound; invalidate it first"):
        rig.b.post_bind(window, region, READ)
    with pytest.raises(ValueError, match="another queue pair"):
        rig.a.post_bind(window, region, READ)
    with pytest.raises(ValueError, match="another queue pair"):
        rig.a.post_invalidate(window)
    assert read(rig, remote) == b"\0\1"


def test_a_refused_bind_leaves_the_window_usable(rig, window, region):
    foreign = rig.keep(rig.keep(rig.device.create_pd()).allocate(8, Access.MW_BIND))
    for qp, local, access, message in (
        (rig.b, rig.buffer(8), READ, "MW_BIND"),
        (rig.b, region[:0], READ, "empty"),
        (rig.b, region, Access.NONE, "REMOTE_READ"),
        (rig.b, region, Access.LOCAL_WRITE, "REMOTE_READ"),
        (rig.b, foreign, READ, "protection domain"),
        (rig.qp(), region, READ, "Connect it first"),
        (rig.qp(QPType.UD), region, READ, "cannot post"),
    ):
        with pytest.raises(ValueError, match=message):
            qp.post_bind(window, local, access)
        assert not window.bound
    assert read(rig, bind(rig, window, region[:2])) == b"\0\1"


def test_a_failed_bind_closes_the_window(rig, window, region):
    rig.b.modify(state=QPState.ERROR)
    with pytest.raises(CompletionError):
        bind(rig, window, region)
    assert window.closed


def test_closing_a_window_revokes_its_key(rig, window, region):
    remote = bind(rig, window, region)
    window.close()
    with pytest.raises(ClosedError):
        rig.b.post_invalidate(window)
    assert not region.closed
    assert_refused(read, rig, remote)


def test_closing_the_buffer_closes_only_a_window_that_is_still_bound(rig, window, region):
    first = rig.buffer(8, Access.MW_BIND)
    bind(rig, window, first)
    rig.b.post_invalidate(window).wait(timeout=SOON)
    first.close()
    remote = bind(rig, window, region)
    region.close()
    assert window.closed
    assert_refused(read, rig, remote)


def test_a_bound_window_and_its_parents_close_in_any_order(rig, caplog):
    with no_leaks():
        for order in itertools.permutations(range(3)):
            data = bytearray(8)
            qp, peer = rig.pair()
            parts = (qp, rig.pd.register(data, Access.MW_BIND), rig.pd.create_window())
            qp.post_bind(parts[2], parts[1], READ).wait(timeout=SOON)
            for place in order:
                parts[place].close()
                assert parts[2].closed
            peer.close()
            assert is_resizable(data)
    assert not caplog.records
