"""What a storage engineer's test file looks like.

    pytest --rdma-lab examples/test_nvme_scenarios.py                    # the kernel's target
    pytest examples/test_nvme_scenarios.py --nvme-target=192.0.2.7 -k "not kernel"

Against a real target, the tests that write are skipped unless --nvme-allow-writes is given.
"""

import os

import pytest

import rdmapy
from rdmapy import nvme


def test_the_subsystem_is_discoverable(nvme_target):
    entries = nvme.discover(
        nvme_target.address, port=nvme_target.port, host_nqn=nvme_target.host_nqn
    )
    assert nvme_target.subsystem in [entry.subsystem_nqn for entry in entries]


def test_data_reads_back(nvme_namespace):
    data = os.urandom(8 * nvme_namespace.block_size)
    nvme_namespace.write(0, data)
    assert nvme_namespace.read(0, blocks=8) == data


def test_a_full_queue_of_reads_is_answered(nvme_controller, nvme_namespace):
    depth = nvme_controller.io_queues[0].depth
    requests = [nvme_namespace.submit_read(lba) for lba in range(depth)]
    assert [request.wait().status for request in requests] == [nvme.Status.SUCCESS] * depth


def test_a_mixed_load_keeps_its_data(nvme_namespace):
    load = nvme_namespace.run_load(count=100, write_fraction=0.5, random=True, verify=True)
    assert load.completed == 100
    assert load.latency.p99 < 10


def test_an_unknown_record_format_is_rejected(nvme_target):
    request = nvme.CMRequest(record_format=1)
    with pytest.raises(nvme.ConnectRejected) as caught:
        nvme.open_queue(nvme_target.address, port=nvme_target.port, request=request)
    assert caught.value.nvme_status == nvme.CMStatus.INVALID_RECORD_FORMAT


def test_an_unknown_subsystem_is_refused(nvme_target):
    with pytest.raises(nvme.CommandError) as caught:
        nvme_target.connect(subsystem="nqn.2026-12.test:missing")
    assert (caught.value.status, caught.value.field) == (0x182, "subsystem_nqn")


def test_identify_needs_an_enabled_controller(nvme_target):
    identify = nvme.Command(opcode=nvme.AdminOpcode.IDENTIFY, cdw10=1)
    with nvme.open_queue(nvme_target.address, port=nvme_target.port) as admin:
        admin.connect(nvme_target.subsystem, host_nqn=nvme_target.host_nqn)
        early = admin.execute(identify, read=4096, check=False)
        admin.enable()
        assert early.status == nvme.Status.COMMAND_SEQUENCE_ERROR
        assert admin.execute(identify, read=4096).status == nvme.Status.SUCCESS


def test_a_read_longer_than_its_sgl_is_refused(nvme_controller, nvme_namespace):
    eight_blocks = nvme.Command(opcode=nvme.IOOpcode.READ, nsid=nvme_namespace.nsid, cdw12=7)
    with pytest.raises(nvme.CommandError, match="invalid SGL length"):
        nvme_controller.io_queues[0].execute(eight_blocks, read=nvme_namespace.block_size)


def test_data_survives_a_host_that_vanishes(nvme_controller, nvme_namespace):
    load = nvme_namespace.run_load(count=20, write_fraction=1, verify=True)
    nvme_controller.disconnect()
    nvme_controller.reconnect()
    assert nvme_namespace.verify(load).verified_blocks == 20 * 4096 // nvme_namespace.block_size


def test_the_kernel_admits_only_listed_hosts(kernel_target):
    kernel_target.set_allowed_hosts(["nqn.2026-12.test:friend"])
    address, subsystem = kernel_target.address, kernel_target.subsystem
    with pytest.raises(nvme.CommandError) as caught:
        nvme.connect(address, subsystem=subsystem, host_nqn="nqn.2026-12.test:stranger")
    assert caught.value.status == nvme.Status.CONNECT_INVALID_HOST
    with nvme.connect(address, subsystem=subsystem, host_nqn="nqn.2026-12.test:friend") as ctrl:
        assert ctrl.namespace_ids() == [1]


def test_a_host_recovers_when_the_kernel_target_restarts(kernel_target):
    with nvme.connect(kernel_target.address, subsystem=kernel_target.subsystem) as ctrl:
        ns = ctrl.namespace(1)
        ns.write(0, b"x" * 512)
        kernel_target.stop()
        with pytest.raises(rdmapy.Disconnected):
            ns.read(0)
        kernel_target.start()
        ctrl.reconnect()
        assert ns.read(0) == b"x" * 512
