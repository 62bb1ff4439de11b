"""Data crosses between our host and the kernel's, through the kernel's target."""

import contextlib
import mmap
import os
import random

import pytest

from rdmapy import lab, nvme

pytestmark = pytest.mark.lab_only


@contextlib.contextmanager
def disks_of(host, target):
    """The open block devices of the target's namespaces, by block size."""
    host.connect(target, io_queues=1, queue_depth=16)
    with contextlib.ExitStack() as stack:
        disks = {}
        for namespace in target.namespaces:
            disk = os.open(host.device(namespace.nsid), os.O_RDWR | os.O_DIRECT)
            stack.callback(os.close, disk)
            disks[namespace.block_size] = disk
        yield disks


@pytest.fixture(scope="module")
def noise():
    return memoryview(random.Random(0).randbytes(1 << 20) * 9)


@pytest.fixture(scope="module")
def target(rdma_address):
    with lab.KernelTarget(rdma_address) as target:
        target.add_namespace(block_size=4096)
        yield target


def stamped(noise, size, number):
    data = bytearray(noise[number : number + size])
    for offset in range(0, size, 1 << 19):  # the noise repeats, and parts must not
        data[offset] = offset >> 19
    return data


@pytest.mark.parametrize("inline", [0, 4096, 8192])
def test_each_host_reads_what_the_other_wrote(target, kernel_host, noise, inline):
    target.stop()
    target.start(inline_size=inline)
    with (
        disks_of(kernel_host, target) as disks,
        nvme.connect(target.address, subsystem=target.subsystem, keep_alive=None) as ctrl,
    ):
        for ns in map(ctrl.namespace, (1, 2)):
            block, disk = ns.block_size, disks[ns.block_size]
            sizes = {
                block,
                4096,
                4096 + block,
                8192,
                8192 + block,
                68 << 10,
                (1 << 20) + block,
                8 << 20,
            }
            for lba, size in enumerate(sorted(sizes), 1):
                ours, theirs = (stamped(noise, size, inline + 2 * lba + n) for n in range(2))
                if size <= 8192 + block:
                    sgl = ns.submit_write(lba, ours).wait().command.sgl
                    assert isinstance(sgl, nvme.InCapsuleSGL) == (size <= inline)
                else:
                    ns.write(lba, ours)
                with mmap.mmap(-1, size) as aligned:
                    assert os.preadv(disk, [aligned], lba * block) == size
                    same = aligned[:] == ours
                    assert same, f"the kernel read other data: {size} bytes, blocks of {block}"
                    aligned[:] = theirs
                    assert os.pwritev(disk, [aligned], lba * block) == size
                if block == 512:
                    ours = ns.read(lba, blocks=size // block)
                else:
                    ns.read_into(lba, ours)
                same = ours == theirs
                assert same, f"we read other data: {size} bytes, blocks of {block}"
