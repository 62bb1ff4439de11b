"""Every command is accounted for when the controller goes or the link is bad."""

import threading
import time

import pytest

import rdmapy
from rdmapy import lab, nvme

pytestmark = pytest.mark.lab_only


def test_keep_alives_flow_while_the_script_sleeps_and_expire_when_paused(kernel_target):
    address, subsystem = kernel_target.address, kernel_target.subsystem
    with (
        nvme.connect(address, subsystem=subsystem, keep_alive=1, io_queues=0) as kept,
        nvme.connect(address, subsystem=subsystem, keep_alive=1) as paused,
    ):
        ns = paused.namespace(1)
        paused.pause_keep_alive()
        event = paused.admin.submit(nvme.Command(opcode=nvme.AdminOpcode.ASYNC_EVENT_REQUEST))
        deadline = time.monotonic() + 10
        while paused.connected and time.monotonic() < deadline:
            time.sleep(0.05)
        assert event.done
        assert event.status != nvme.Status.SUCCESS
        with pytest.raises(rdmapy.Disconnected, match=r"peer disconnected.*\nKeep-alives were pau"):
            ns.read(0, timeout=0)
        assert kept.namespace_ids() == [1]
        paused.reconnect()
        assert ns.read(0) == bytes(512)


@pytest.mark.needs("complete_flush")
def test_a_port_removed_under_load_loses_no_acknowledged_write(kernel_target):
    with nvme.connect(kernel_target.address, subsystem=kernel_target.subsystem) as ctrl:
        ns = ctrl.namespace(1)
        (remover := threading.Timer(0.5, kernel_target.stop)).start()
        load = ns.run_load(duration=20, write_fraction=0.5, blocks=1024, verify=True, check=False)
        remover.join()
        assert isinstance(load.error, rdmapy.Disconnected)
        assert load.completed > 0
        assert load.lost <= 32  # none, if the target had caught up
        assert load.submitted == load.completed + load.failed + load.lost

        with pytest.raises(nvme.ConnectRejected, match=r"invalid service ID|Connection refused"):
            ctrl.reconnect()
        kernel_target.start()
        ctrl.reconnect()
        assert ns.verify(load).verified_blocks > 0


@pytest.fixture
def far_target(rdma_link):
    with lab.KernelTarget(rdma_link.b.address) as target:
        yield target


def test_a_lossy_link_loses_no_command(rdma_link, far_target):
    address, subsystem = far_target.address, far_target.subsystem
    with nvme.connect(address, subsystem=subsystem, keep_alive=None) as ctrl:
        ns = ctrl.namespace(1)
        rdma_link.set(loss=0.01)
        load = ns.run_load(count=100, depth=8, write_fraction=0.5, blocks=128, verify=True)
        rdma_link.set(loss=0)
        assert (load.submitted, load.completed, load.lost) == (100, 100, 0)
        assert load.verified_blocks >= 128


def test_a_target_that_falls_silent_is_found_by_the_keep_alive(rdma_link, far_target):
    with nvme.connect(far_target.address, subsystem=far_target.subsystem, keep_alive=1) as ctrl:
        ns = ctrl.namespace(1)
        rdma_link.b.set(loss=1)
        with pytest.raises(rdmapy.Disconnected, match="did not answer a keep-alive in 1 s"):
            ns.read(0, timeout=10)
        rdma_link.set(loss=0)
