"""Testing a host against a target that misbehaves. Run it with `pytest --rdma-lab THIS_FILE`.

The host here is rdmapy's own. Yours, or the kernel's, connects to `target.address`, `target.port`
and `target.subsystem` in the same way.
"""

import pytest

import rdmapy
from rdmapy import nvme
from rdmapy.nvme import IOOpcode


def connect(target):
    return nvme.connect(target.address, port=target.port, subsystem=target.subsystem)


def test_a_rejected_io_queue_fails_the_connect(scripted_target):
    scripted_target.reject(nvme.CMStatus.INVALID_IRD, queue_id=1)
    with pytest.raises(nvme.ConnectRejected) as caught:
        connect(scripted_target)
    assert caught.value.nvme_status == nvme.CMStatus.INVALID_IRD
    assert [seen.request.queue_id for seen in scripted_target.requests] == [0, 1]


def test_a_bad_block_fails_only_the_reads_that_cover_it(scripted_target):
    scripted_target.on(IOOpcode.READ, lba=100).fail(nvme.Status.UNRECOVERED_READ_ERROR)
    with connect(scripted_target) as controller:
        disk = controller.namespace(1)
        assert disk.read(92, blocks=8) == bytes(4096)
        with pytest.raises(nvme.CommandError, match="unrecovered read error"):
            disk.read(96, blocks=8)


def test_a_write_that_was_cut_off_can_be_repeated(scripted_target):
    scripted_target.on(IOOpcode.WRITE, times=1).disconnect()
    with connect(scripted_target) as controller:
        disk = controller.namespace(1)
        with pytest.raises(rdmapy.Disconnected):
            disk.write(7, b"x" * 512)
        controller.reconnect()
        disk.write(7, b"x" * 512)
    assert scripted_target.namespaces[0].read(7) == b"x" * 512
    writes = [seen for seen in scripted_target.commands if seen.command.opcode == IOOpcode.WRITE]
    assert [seen.status for seen in writes] == [None, nvme.Status.SUCCESS]
