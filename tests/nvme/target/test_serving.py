"""What the target serves when no rule is in the way."""

import os
import textwrap
import threading

import pytest

import rdmapy
from rdmapy import nvme
from rdmapy.nvme import AdminOpcode, IOOpcode, LogPage, Status
from tests.support.connections import reason
from tests.support.nvme_target import connect, discover, open_queue
from tests.support.processes import PYTHON, run, wait_until
from tests.support.resources import no_leaks

HOSTS = ["nqn.2026-12.test:a", "nqn.2026-12.test:b"]


@pytest.mark.needs("windows")
def test_two_hosts_share_a_namespace_by_every_way_of_transfer(scripted_target):
    target = scripted_target
    with (
        connect(target, host_nqn=HOSTS[0], io_queues=2) as writer,
        connect(target, host_nqn=HOSTS[1], remote_invalidation=True) as reader,
    ):
        source, sink = writer.namespace(1), reader.namespace(1)
        for size in (512, 4096, 4608, 3 << 20):  # the last is more than a queue stages at once
            data = os.urandom(size)
            source.write(3, data)
            assert sink.read(3, blocks=size // 512) == data
        source.write_zeroes(4, blocks=2)
        source.deallocate(7, blocks=30)
        expected = data[:512] + bytes(1024) + data[1536:2048] + bytes(30 * 512) + data[17408:17920]
        assert target.namespaces[0].read(3, blocks=35) == expected
        assert reader.smart_log().write_commands == 6
    ways = {(s.host_nqn, s.queue_id, s.command.sgl.type) for s in target.commands if s.queue_id}
    assert ways >= {(HOSTS[0], 1, 0x01), (HOSTS[0], 2, 0x40), (HOSTS[1], 1, 0x4F)}


@pytest.mark.needs("windows")
def test_the_answer_invalidates_the_key_if_the_host_asks(scripted_target):
    request = nvme.CMRequest(host_rq_size=2, host_sq_size=1).pack()
    data = nvme.ConnectData(subsystem_nqn=scripted_target.subsystem, host_nqn=HOSTS[0]).pack()
    where = scripted_target.address, scripted_target.port
    with rdmapy.connect(*where, private_data=request, timeout=20) as connection:
        pd, qp = connection.pd, connection._session.qp
        region, window = pd.register(bytearray(data), rdmapy.Access.MW_BIND), pd.create_window()
        qp.post_bind(window, region, rdmapy.Access.REMOTE_READ).wait(timeout=20)
        remote = window.remote
        sgl = nvme.KeyedSGL(address=remote.address, length=1024, rkey=remote.rkey, type=0x4F)
        capsule = nvme.ConnectCommand(sq_size=1).to_command().pack()
        connection.send(capsule[:24] + sgl.pack() + capsule[40:])
        assert nvme.Completion.unpack(connection.recv(timeout=20)).status == Status.SUCCESS
        assert not window.bound


def test_its_limits_are_what_it_reports_and_enforces(rdma_address):
    limits = {"max_transfer": 8192, "max_queue_depth": 3, "max_io_queues": 2, "max_connections": 3}
    with (
        nvme.Target(rdma_address, 0, inline_size=0, block_size=4096, history=3, **limits) as target,
        connect(target, io_queues=8, queue_depth=64) as controller,
    ):
        assert [queue.depth for queue in controller.io_queues] == [2, 2]  # of three entries
        assert (controller.max_transfer, controller.info.in_capsule_size) == (8192, 0)
        controller.namespace(1).write(0, bytes(5 * 4096), queue_id=1)
        assert [seen.command.blocks for seen in target.commands] == [2, 2, 1]
        with pytest.raises(nvme.ConnectRejected) as caught:
            open_queue(target)
        assert caught.value.nvme_status == nvme.CMStatus.NO_RESOURCES


def test_a_file_has_the_data_and_is_synced_by_a_flush(rdma_address, tmp_path, monkeypatch):
    image, synced, sync = tmp_path / "image", [], os.fdatasync
    image.write_bytes(b"a" * 2048 + b"tail")
    monkeypatch.setattr(os, "fdatasync", lambda fd: (sync(fd), synced.append(image.read_bytes())))
    with nvme.Target(rdma_address, 0, file=image) as target, connect(target) as controller:
        disk = controller.namespace(1)
        disk.write(1, b"b" * 512)
        assert not synced
        disk.flush()
        assert synced == [b"a" * 512 + b"b" * 512 + b"a" * 1024 + b"tail"]
        disk.write(0, b"c" * 512, force_unit_access=True)
        controller.set_feature(nvme.Feature.VOLATILE_WRITE_CACHE, 0)
        disk.write(0, b"d" * 512)
        assert [data[:1] for data in synced[1:]] == [b"c", b"c", b"d"]

        os.truncate(image, 512)
        with pytest.raises(nvme.CommandError) as caught:
            disk.read(2)
        assert caught.value.status == Status.UNRECOVERED_READ_ERROR


def test_discovery_follows_the_allowed_hosts_and_announces_changes(scripted_target):
    target, names = scripted_target, [f"nqn.2026-12.test:{number}" for number in range(6)]
    with connect(target, subsystem=nvme.DISCOVERY_NQN, host_nqn=HOSTS[0]) as service:
        target.set_allowed_hosts(HOSTS[1:])
        for name in names:
            target.add_subsystem(name, allowed_hosts=HOSTS[:1])
        assert service.get_event(timeout=10).log_page == LogPage.DISCOVERY
        entries = service.discovery_log()
    assert [entry.subsystem_nqn for entry in entries] == [nvme.DISCOVERY_NQN, *names]
    assert {(entry.address, entry.port) for entry in entries} == {(target.address, target.port)}
    assert discover(target, host_nqn=HOSTS[1])[-1].subsystem_nqn == target.subsystem


def test_a_host_hears_of_namespaces_that_come_and_go(scripted_target):
    with connect(scripted_target) as controller:
        added = scripted_target.add_namespace(size=4096)
        assert controller.get_event(timeout=10).log_page == LogPage.CHANGED_NAMESPACES
        assert controller.log_page(LogPage.CHANGED_NAMESPACES, 8) == b"\2".ljust(8, b"\0")
        disk = controller.namespace(2)
        scripted_target.remove_namespace(added)
        assert controller.get_event(timeout=10).log_page == LogPage.CHANGED_NAMESPACES
        with pytest.raises(nvme.CommandError, match="invalid namespace"):
            disk.read(0)

        request = nvme.Command(opcode=AdminOpcode.ASYNC_EVENT_REQUEST)
        waiting = [controller.admin.submit(request) for _ in range(5)]
        assert waiting[4].wait(check=False).status == Status.ASYNC_EVENT_LIMIT_EXCEEDED
        assert controller.abort(waiting[0])
        controller.reset()
        assert controller.namespace_ids() == [1]


def test_keep_alives_keep_a_controller_and_silence_ends_it(scripted_target):
    with connect(scripted_target, keep_alive=1.2) as controller:
        scripted_target.on(AdminOpcode.KEEP_ALIVE).call(lambda seen: None).wait(4, timeout=10)
        controller.pause_keep_alive()
        assert scripted_target.connections == 2
        wait_until(lambda: not controller.connected and not scripted_target.connections)


def test_it_restarts_with_its_data_and_leaves_nothing_when_closed(rdma_address):
    with no_leaks(), nvme.Target(rdma_address, 0) as target, connect(target) as controller:
        disk = controller.namespace(1)
        disk.write(0, b"x" * 16384)
        target.stop()
        with pytest.raises(nvme.ConnectRejected) as caught:
            controller.reconnect()
        assert caught.value.reason == reason(rdmapy.RejectReason.INVALID_SERVICE_ID)
        target.start()
        controller.reconnect()
        assert disk.read(31) == b"x" * 512
        rule = target.on(IOOpcode.READ).hold()
        held = disk.submit_read(0, blocks=32)
        rule.wait(timeout=10)
        target.close()
        with pytest.raises(rdmapy.Disconnected):
            held.wait()
    assert "rdmapy-nvme-target" not in [thread.name for thread in threading.enumerate()]
    assert str(target.commands[-1]) == "queue 1: Read (namespace 1, LBA 0, 32 blocks): no answer"


@pytest.mark.lab_only
def test_it_takes_only_its_own_address_and_no_port_in_use(scripted_target):
    second = nvme.Target(scripted_target.address, scripted_target.port)
    with pytest.raises(rdmapy.AddressError), second:
        pass
    assert second.closed
    with pytest.raises(nvme.ConnectRejected):
        nvme.open_queue("2001:db8::1", port=scripted_target.port)
    assert scripted_target.requests == []


def test_a_rule_that_raises_is_reported_and_the_command_is_served(rdma_address):
    def broken(*arguments):
        raise KeyError("from a rule")

    with nvme.Target(rdma_address, 0) as target, connect(target) as controller:
        disk, reads = controller.namespace(1), target.on(IOOpcode.READ)
        for add in (
            lambda: target.on(when=broken).drop(),
            lambda: reads.call(broken),
            lambda: reads.replace_data(broken),
            lambda: reads.replace_completion(broken),
        ):
            rule = add()
            assert disk.read(0) == bytes(512)
            with pytest.raises(KeyError, match="from a rule"):
                rule.wait(timeout=10)
        target.reject(1, when=lambda seen: pytest.fail("from a rule"))
        open_queue(target).close()
        with pytest.raises(pytest.fail.Exception, match="from a rule"):
            target.close()


@pytest.mark.lab_only
def test_at_the_locked_memory_limit_it_slows_down_and_then_refuses(rdma_address):
    script = """
        import re, resource, sys
        import rdmapy
        from rdmapy import nvme

        def allow(more):
            with open("/proc/self/status") as status:
                pinned = int(re.search(r"VmPin:\\s*(\\d+)", status.read())[1]) << 10
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (pinned + more, resource.RLIM_INFINITY))

        size = 256 << 10
        with nvme.Target(sys.argv[1], 0) as target:
            with nvme.connect(target.address, port=target.port, subsystem=target.subsystem) as host:
                disk = host.namespace(1)
                with host.pd.allocate(2 * size, rdmapy.Access.REMOTE_READ) as buffer:
                    allow(size * 3 // 2)
                    writes = [disk.submit_write(0, buffer[:size]) for _ in range(4)]
                    writes.append(disk.submit_write(0, buffer))
                    print(*(write.wait(check=False).status.name for write in writes))
                request = nvme.CMRequest(queue_id=1, host_rq_size=128, host_sq_size=127)
                try:
                    nvme.open_queue(target.address, port=target.port, request=request, depth=1)
                except nvme.ConnectRejected as error:
                    print(error.nvme_status.name, target.requests[-1].rejected_with.hex())
    """
    limited = ["setpriv", "--bounding-set=-ipc_lock"]  # or root would have no limit
    done = run([*limited, *PYTHON, "-c", textwrap.dedent(script), rdma_address], check=True)
    assert done.stdout == "SUCCESS " * 4 + "SUCCESS\nNO_RESOURCES 00000600\n"
    assert "locked" in done.stderr
