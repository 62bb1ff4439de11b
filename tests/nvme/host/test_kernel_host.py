"""Data crosses between our host and the kernel's, through the kernel's target."""

import contextlib
import mmap
import os
import random
from pathlib import Path

import pytest

from rdmapy import lab, nvme
from tests.support.processes import run, wait_until

pytestmark = pytest.mark.lab_only


def disks_in(folder):
    return [path for path in Path(folder).glob("nvme*n[0-9]") if "c" not in path.name]


@contextlib.contextmanager
def kernel_host(target):
    """The block devices of the target's namespaces, by block size."""
    run(["modprobe", "nvme_rdma"])
    options = f"transport=rdma,traddr={target.address},trsvcid={target.port},nqn={target.subsystem}"
    with open("/dev/nvme-fabrics", "r+b", buffering=0) as fabrics:
        fabrics.write(f"{options},nr_io_queues=1,queue_size=16".encode())
        instance = fabrics.read(4096).decode().partition(",")[0].removeprefix("instance=")
    try:
        with contextlib.ExitStack() as stack:
            wait_until(lambda: len(disks_in("/dev")) == len(disks_in("/sys/block")) == 2)
            disks = {}
            for path in disks_in("/dev"):
                size = Path("/sys/block", path.name, "queue/logical_block_size").read_text()
                disks[int(size)] = fd = os.open(path, os.O_RDWR | os.O_DIRECT)
                stack.callback(os.close, fd)
            yield disks
    finally:
        Path(f"/sys/class/nvme/nvme{instance}/delete_controller").write_text("1")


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
def test_each_host_reads_what_the_other_wrote(target, noise, inline):
    target.stop()
    target.start(inline_size=inline)
    with (
        kernel_host(target) as disks,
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
