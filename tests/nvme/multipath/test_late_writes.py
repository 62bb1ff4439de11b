"""A write that its path has left unanswered may still land. Nothing newer may be there by then."""

import contextlib
import threading
import time

import pytest

import rdmapy
from rdmapy import nvme
from rdmapy._base.core import core_of
from rdmapy.nvme import ANAState, IOOpcode, PathEventKind
from rdmapy.nvme.multipath import router
from tests.support.processes import wait_until

OLD, NEW = b"o" * 512, b"n" * 512


def event(paths, kind):
    return next((event for event in paths.events if event.kind == kind), None)


@pytest.mark.usefixtures("no_collection")
@pytest.mark.parametrize(("quiesce_time", "survivor"), [(None, NEW), (0, OLD)])
def test_a_late_write_lands_over_its_retry_only_if_the_wait_is_cut(
    target, connect, quiesce_time, survivor
):
    """The target may go on for three keep-alive times, and takes two."""
    a = target.ports[0]
    late = target.on(IOOpcode.WRITE, port=a, times=1).hold(before=True)
    with connect(keep_alive=2, quiesce_time=quiesce_time) as paths:
        ns = paths.namespace(1)
        request = ns.submit_write(0, OLD)
        late.wait()
        a.stop()
        landing = threading.Timer(4, late.release)
        if quiesce_time is None:
            landing.start()
            assert ns.read(0) == bytes(512)  # reads do not wait
        request.wait()
        ns.write(0, NEW)
        if quiesce_time is None:
            landing.join()
            assert "writes wait 6 s" in event(paths, PathEventKind.WRITES_HELD).text
        else:
            late.release()
        assert ns.read(0) == survivor


def test_writes_wait_only_if_one_was_left_unanswered(target, connect):
    with connect(quiesce_time=600) as paths:
        ns = paths.namespace(1)
        ns.write(0, OLD)
        ns.submit_write(0, OLD).wait()
        target.on(IOOpcode.READ, times=1).disconnect()
        ns.read(0)
        ns.write(0, NEW)
        port = ns.path.port
        target.on(IOOpcode.WRITE, times=1).disconnect()
        with pytest.raises(TimeoutError):
            ns.write(0, OLD, timeout=0.3)
        paths.wait_until(lambda: event(paths, PathEventKind.WRITES_HELD) and ns.path)
        with pytest.raises(nvme.NoUsablePath) as refused:
            ns.write(0, OLD, timeout=0)
        assert refused.match(rf":{port} has left one unanswered, which may land for (5\d\d|600)\.")


def test_a_write_that_was_given_up_holds_back_those_on_other_paths(target, paths):
    ns = paths.namespace(1)
    late = target.on(IOOpcode.WRITE, times=1).hold(before=True)
    with pytest.raises(rdmapy.TimedOut):
        ns.write(0, OLD, timeout=0.1)
    late.wait()
    paths.pin(paths.paths[1])
    with pytest.raises(nvme.NoUsablePath, match="has left one unanswered"):
        ns.write(0, NEW, timeout=0.3)
    late.release()
    ns.write(0, NEW)
    assert ns.read(0) == NEW


def test_without_keep_alives_a_lost_write_is_not_sent_again(target, connect):
    with connect(keep_alive=None, quiesce_time=None) as paths:
        ns = paths.namespace(1)
        target.on(IOOpcode.WRITE, times=1).disconnect()
        with pytest.raises(rdmapy.Disconnected, match=r"may or may not.*without keep-alives"):
            ns.write(0, OLD)
        assert ns.read(0) == bytes(512)


def test_what_depends_on_the_state_that_it_changes_is_never_sent_twice(target, paths):
    ns = paths.namespace(1)
    for opcode, call in [
        (IOOpcode.COMPARE, lambda: ns.compare_and_write(0, bytes(512), NEW)),
        (IOOpcode.RESERVATION_REGISTER, lambda: ns.reservations.register(0xA)),
    ]:
        with target.on(opcode).disconnect() as cut, pytest.raises(rdmapy.Disconnected) as lost:
            call()
        assert lost.match("may or may not be carried out")
        assert cut.hits == 1
        paths.wait_until(lambda: all(path.connected for path in paths.paths))
        # A controller that refuses it for its ANA state has not carried it out.
        target.ports[paths.paths.index(ns.path)].set_ana_state(ANAState.INACCESSIBLE, notify=False)
        call()
        for port in target.ports:
            port.set_ana_state(ANAState.OPTIMIZED)
    assert ns.read(0) == NEW

    ns.reservations.acquire(0xA, nvme.ReservationType.EXCLUSIVE_ACCESS)
    target.on(IOOpcode.RESERVATION_REPORT, times=1).disconnect()
    assert [registrant.key for registrant in ns.reservations.report().registrants] == [0xA]
    ns.write(0, OLD)  # the reservation is the host's, on any path
    assert ns.reservations.notifications() == []


def test_a_write_with_one_part_refused_and_another_lost_waits_too(target, paths):
    """Even if its caller hears of the loss before the controller's other queues do."""
    ns, controller = paths.namespace(1), paths.paths[0].controller
    core_of(controller.io_queues[0]).session.on_end.insert(0, lambda: time.sleep(0.2))
    refusal = target.on(IOOpcode.WRITE, lba=0, times=1).fail(nvme.Status.ANA_TRANSITION)
    target.on(IOOpcode.WRITE, lba=2048, times=1).hold(before=True)
    target.on(IOOpcode.WRITE, lba=2048, times=1).call(
        lambda seen: threading.Timer(0.1, core_of(controller.io_queues[0]).end, ["cut"]).start()
    )
    ns.write(0, bytes(2049 * 512))
    assert refusal.hits == 1
    assert event(paths, PathEventKind.WRITES_HELD)


def test_a_full_queue_leaves_no_write_unanswered(target, connect):
    with connect(queue_depth=1) as paths, target.on(IOOpcode.READ).hold():
        ns = paths.namespace(1)
        ns.submit_read(0)
        with pytest.raises(rdmapy.QueueFull):
            ns.submit_write(0, OLD)
        paths.pin(paths.paths[1])
        ns.write(0, NEW, timeout=20)


def test_the_patience_with_a_write_that_was_given_up_begins_anew_and_ends(target, paths):
    one, two = paths.namespace(1), paths.namespace(target.add_namespace().nsid)
    first, second = paths.paths
    connection, queue = core_of(first).connection, core_of(first.controller.io_queues[0])

    @contextlib.contextmanager
    def given_up_long_ago():
        paths.pin(first)
        paths.wait_until(lambda: one.path)
        with target.on(IOOpcode.WRITE, times=1).hold() as held:
            with pytest.raises(rdmapy.TimedOut):
                one.write(0, OLD, timeout=0.1)
            held.wait()
            paths.pin(second)
            with pytest.raises(nvme.NoUsablePath):
                one.write(0, NEW, timeout=0)
            connection.holding_since -= router.DEFAULT_TIMEOUT
            yield

    with given_up_long_ago():
        pass
    wait_until(lambda: queue.pump() or not queue.outstanding)
    two.write(0, NEW)
    with given_up_long_ago():
        assert not event(paths, PathEventKind.LOST)
        one.write(0, NEW)
    assert "given up had no answer" in event(paths, PathEventKind.LOST).text
