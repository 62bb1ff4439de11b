"""Choosing paths, against the scriptable target."""

import asyncio
import gc
import os
import threading
import warnings
import weakref

import pytest

import rdmapy
from rdmapy import aio, nvme
from rdmapy.nvme import ANAState, IOOpcode, PathEventKind, Status
from tests.support.processes import wait_until
from tests.support.resources import no_leaks

DATA = os.urandom(1024)


def last_port(target):
    return [seen.port_id for seen in target.commands if seen.queue_id][-1]


def kinds(paths, *wanted):
    return [(event.path, event.kind) for event in paths.events if event.kind in wanted]


def test_the_best_path_is_used_and_each_change_is_an_event(target, paths):
    (a, b), (first, second) = target.ports, paths.paths
    a.set_ana_state(ANAState.NON_OPTIMIZED)
    ns = paths.namespace(1)
    ns.write(0, DATA)
    assert (ns.path, last_port(target)) == (second, b.id)

    b.set_ana_state(ANAState.INACCESSIBLE)
    paths.wait_until(lambda: second.ana_state(1) == ANAState.INACCESSIBLE)
    assert (ns.read(0, blocks=2), last_port(target)) == (DATA, a.id)
    told, switched = paths.events[-2:]
    assert (told.kind, told.path, told.nsid) == (PathEventKind.ANA_CHANGED, 1, 1)
    assert (switched.kind, switched.path) == (PathEventKind.SWITCHED, 0)
    assert told.monotonic <= switched.monotonic
    assert str(told).endswith(f":{b.port}: namespace 1 is in the ANA state inaccessible")

    b.set_ana_state(ANAState.OPTIMIZED)
    paths.wait_until(lambda: ns.path is second)
    paths.pin(first)
    ns.read(0)
    assert (paths.pinned, last_port(target)) == (first, a.id)
    a.stop()
    paths.wait_until(lambda: not first.connected)
    with pytest.raises(nvme.NoUsablePath, match=r"lost [\d.]+ s ago(.|\n)*pinned to another"):
        ns.read(0, timeout=0.1)
    paths.pin(None)
    assert (ns.read(0), last_port(target)) == (DATA[:512], b.id)
    a.start()
    paths.wait_until(lambda: first.connected)
    assert (0, PathEventKind.LOST) in kinds(paths, PathEventKind.LOST)


def test_a_transition_is_waited_out_even_if_nothing_announces_it(target, paths):
    ns, b = paths.namespace(1), target.ports[1]
    for port in target.ports:
        port.set_ana_state(ANAState.CHANGE, notify=False)
    request = ns.submit_write(0, DATA)
    with pytest.raises(TimeoutError):
        request.wait(timeout=0.3)
    assert (request.done, request.status) == (False, None)
    b.set_ana_state(ANAState.OPTIMIZED, notify=False)
    assert request.wait().status == Status.SUCCESS
    assert (target.namespaces[0].read(0, blocks=2), last_port(target)) == (DATA, b.id)


def test_a_transition_that_outlasts_its_time_costs_the_connection(rdma_address):
    with (
        nvme.Target(rdma_address, 0, ana_transition_time=1) as target,
        nvme.connect_paths([(target.address, target.port)], subsystem=target.subsystem) as paths,
    ):
        paths.namespace(1)
        target.ports[0].set_ana_state(ANAState.CHANGE)
        paths.wait_until(lambda: any("lost: namespace 1 was still" in e.text for e in paths.events))


def test_only_errors_of_a_path_are_tried_elsewhere(target, paths):
    ns, (a, b) = paths.namespace(1), target.ports
    with target.on(IOOpcode.WRITE, port=a).fail(Status.INTERNAL_PATH_ERROR, do_not_retry=False):
        ns.write(0, DATA)
    assert last_port(target) == b.id
    for status in (Status.UNRECOVERED_READ_ERROR, Status.INTERNAL_PATH_ERROR):
        with target.on(IOOpcode.READ).fail(status) as rule, pytest.raises(nvme.CommandError):
            ns.read(0)
        assert rule.hits == 1
    with target.on(IOOpcode.READ).fail(Status.UNRECOVERED_READ_ERROR):
        assert ns.submit_read(0).wait(check=False).status == Status.UNRECOVERED_READ_ERROR
    with pytest.raises(ValueError, match="lba"):
        ns.read(ns.blocks)


def test_every_kind_of_call_outlasts_its_path(target, paths):
    ns, into = paths.namespace(1), bytearray(1024)
    big = os.urandom(200 << 10)
    for opcode, call, expected in [
        (IOOpcode.WRITE, lambda: ns.write(0, big), None),
        (IOOpcode.READ, lambda: ns.read(0), big[:512]),
        (IOOpcode.WRITE, lambda: ns.submit_write(0, DATA).wait().status, Status.SUCCESS),
        (IOOpcode.READ, lambda: ns.submit_read(1).wait().data, DATA[512:]),
        (IOOpcode.READ, lambda: ns.read_into(0, into) or into, DATA),
        (IOOpcode.WRITE_ZEROES, lambda: ns.write_zeroes(0), None),
        (IOOpcode.FLUSH, ns.flush, None),
    ]:
        cut = target.on(opcode, times=1).disconnect()
        assert (call(), cut.hits) == (expected, 1)
    assert target.namespaces[0].read(0, blocks=400) == bytes(512) + DATA[512:] + big[1024:]


@pytest.mark.usefixtures("no_collection")
def test_a_path_that_falls_silent_is_left_when_its_keep_alives_fail(target, connect):
    with connect(keep_alive=2) as paths:
        ns = paths.namespace(1)
        with target.on(port=target.ports[0]).drop():
            ns.write(0, DATA)
            assert (0, PathEventKind.LOST) in kinds(paths, PathEventKind.LOST)
            assert last_port(target) == target.ports[1].id


@pytest.mark.needs("nvme_authentication")
def test_every_path_logs_in_again_with_the_options_of_connect(kernel_target):
    me, secret = "nqn.2026-12.test:me", nvme.Secret.generate()
    kernel_target.set_secrets(me, dhchap_secret=secret)
    addresses = [(port.address, port.port) for port in (kernel_target, kernel_target.add_port())]
    options = {"subsystem": kernel_target.subsystem, "host_nqn": me, "traffic_class": 104}
    options |= {"discover": True, "dhchap_hashes": iter(nvme.HashFunction)}
    with nvme.connect_paths(addresses, dhchap_secret=secret.reveal(), **options) as paths:
        ns = paths.namespace(1)
        for path in paths.paths:
            path.controller.disconnect()
        paths.wait_until(lambda: all(path.connected for path in paths.paths))
        assert all(path.controller.authentication for path in paths.paths)
        assert ns.read(0) == bytes(512)
    with pytest.raises(nvme.AuthenticationError):
        nvme.connect_paths(addresses, **options | {"dhchap_hashes": None})


def test_requests_wait_for_a_path_up_to_the_depth_of_a_queue(target, connect):
    with connect(queue_depth=2) as paths:
        ns = paths.namespace(1)
        for port in target.ports:
            port.stop()
        paths.wait_until(lambda: ns.path is None)
        requests = [ns.submit_write(lba, DATA) for lba in (0, 2)]
        with pytest.raises(rdmapy.QueueFull, match="2 are waiting"):
            ns.submit_read(0)
        target.ports[1].start()
        assert [request.wait().status for request in requests] == [Status.SUCCESS] * 2


def test_a_namespace_with_other_identifiers_is_never_written(kernel_target):
    with nvme.Target(kernel_target.address, 0, subsystem=kernel_target.subsystem) as impostor:
        addresses = [(each.address, each.port) for each in (kernel_target, impostor)]
        with nvme.connect_paths(addresses, subsystem=impostor.subsystem) as paths:
            ns = paths.namespace(1)
            with pytest.raises(nvme.InactiveNamespace):
                paths.namespace(2)
            kernel_target.stop()
            paths.wait_until(lambda: not paths.paths[0].connected)
            with pytest.raises(nvme.NoUsablePath, match="namespace 1 has other identifiers"):
                ns.write(0, DATA, timeout=0.1)


def test_changes_of_a_namespace_are_followed(target, paths):
    added = target.add_namespace(size=1 << 20, ana_group=2)
    target.ports[0].set_ana_state(ANAState.INACCESSIBLE, group=2)
    one, two = paths.namespace(1), paths.namespace(added.nsid)
    assert (one.path, two.path) == paths.paths
    target.resize_namespace(added, 2 << 20)
    paths.wait_until(lambda: two.blocks == 4096)
    two.write(4094, DATA)
    target.remove_namespace(added)
    paths.wait_until(lambda: two.path is None)
    with pytest.raises(nvme.InactiveNamespace):
        paths.namespace(added.nsid)  # which also waits until both paths know
    with pytest.raises(nvme.NoUsablePath, match="namespace 2 is not active"):
        two.read(0, timeout=0)


def test_a_protected_namespace_works_again_after_a_format(target, paths):
    nsid, controller = target.add_namespace(size=4096, protection=1).nsid, paths.paths[0].controller
    paths.namespace(nsid)
    controller.format_namespace(nsid, lba_format=0, protection_type=1)
    assert paths.namespace(nsid).read(0)[:512] == bytes(512)


def test_lost_controllers_do_not_pile_up_in_a_program_that_only_reads(paths):
    first, lost = paths.paths[0], weakref.WeakSet()
    for _ in range(3):
        lost.add(first.controller)
        first.controller.disconnect()
        paths.wait_until(lambda: first.connected)
    wait_until(lambda: (gc.collect(), not lost)[1])  # the last goes just after its successor comes


def test_paths_are_discovered_and_one_that_is_down_at_first_joins_later(target, connect):
    a, b = target.ports
    with nvme.connect_paths(
        [(a.address, a.port)], subsystem=target.subsystem, discover=True
    ) as all:
        assert [(path.port, path.connected) for path in all.paths] == [
            (a.port, True),
            (b.port, True),
        ]
    with pytest.raises(rdmapy.AddressError, match="lists no path"):
        nvme.connect_paths([(a.address, a.port)], subsystem="nqn.2026-12.test:no", discover=True)
    a.stop()
    with connect(queue_depth=7) as paths:
        ns = paths.namespace(1)
        assert {path for path, _ in kinds(paths, PathEventKind.CONNECT_FAILED)} == {0}
        a.start()
        paths.pin(paths.paths[0])
        ns.read(0)
        assert paths.paths[0].controller.io_queues[0].depth == 7
    a.stop()
    b.stop()
    with pytest.raises(rdmapy.ConnectionRejected, match=f":{b.port}: cannot connect"):
        connect()


def test_asyncio_tasks_outlast_a_path(target):
    async def main():
        addresses = [(port.address, port.port) for port in target.ports]
        options = {"subsystem": target.subsystem, "quiesce_time": 0.1}
        async with aio.nvme.connect_paths(addresses, **options) as paths:
            ns = await paths.namespace(1)
            cut = target.on(IOOpcode.WRITE, lba=4, times=1).disconnect()
            await asyncio.gather(*(ns.write(2 * n, DATA) for n in range(8)))
            assert (await ns.read(0, blocks=16), cut.hits) == (DATA * 8, 1)
            paths.pin(paths.paths[0])
            assert (await ns.submit_read(0).wait()).data == DATA[:512]
            assert ns.path == paths.pinned == paths.paths[0]
            assert (await ns.run_load(count=10)).completed == 10

    asyncio.run(main())


@pytest.mark.concurrency
def test_closing_or_dropping_ends_waits_and_leaves_nothing(target, connect):
    connect().close()
    threads = set(threading.enumerate())
    with no_leaks():
        paths = connect()
        ns = paths.namespace(1)
        paths.paths[0].controller.disconnect()
        target.ports[1].stop()
        paths.wait_until(lambda: ns.path is paths.paths[0])
        if (child := os.fork()) == 0:
            try:
                with pytest.raises(rdmapy.ClosedError, match="parent process"):
                    ns.read(0)
                assert not paths.paths[0].connected
                paths.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        ns.read(0)
        paths.pin(paths.paths[1])
        (closer := threading.Timer(0.2, paths.close)).start()
        with pytest.raises(rdmapy.ClosedError):
            ns.read(0)
        closer.join()

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            connect().namespace(1).read(0)
            gc.collect()
        assert any("unclosed multipath" in str(warning.message) for warning in caught)
        wait_until(lambda: not target.ports[0].connections)
    wait_until(lambda: set(threading.enumerate()) <= threads)
