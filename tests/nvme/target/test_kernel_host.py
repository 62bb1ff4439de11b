"""The target against the Linux kernel's host, which this project did not write."""

import errno
import json
import os

import pytest

from rdmapy import lab
from rdmapy.nvme import AdminOpcode, CMStatus, IOOpcode, Status, Target
from tests.support.kernel_host import discovered, read_directly
from tests.support.processes import run, wait_until

pytestmark = pytest.mark.lab_only


def test_discovery_lists_what_this_host_may_use(kernel_host):
    with Target("2001:db8::1", 0) as target:
        target.add_subsystem("nqn.2026-12.test:ours", allowed_hosts=[kernel_host.host_nqn])
        target.add_subsystem("nqn.2026-12.test:theirs", allowed_hosts=["nqn.2026-12.test:other"])
        target.add_referral("192.0.2.9", 4421)
        records = discovered(kernel_host, target)
    here = ("ipv6", target.address, str(target.port))
    assert [(r["subnqn"], r["adrfam"], r["traddr"], r["trsvcid"]) for r in records] == [
        ("nqn.2014-08.org.nvmexpress.discovery", *here),
        (target.subsystem, *here),
        ("nqn.2026-12.test:ours", *here),
        ("nqn.2014-08.org.nvmexpress.discovery", "ipv4", "192.0.2.9", "4421"),
    ]


def test_a_file_system_made_through_the_target_is_whole_in_its_file(rdma_address, tmp_path):
    image, folder, data = tmp_path / "image", tmp_path / "mounted", os.urandom(3 << 20)
    folder.mkdir()

    with Target(rdma_address, 0, file=image, size=16 << 20) as target:
        with lab.KernelHost() as host:
            host.connect(target)
            disk = host.device()
            run(["mkfs.ext4", "-q", disk], check=True)
            run(["mount", "-t", "ext4", disk, folder], check=True)
            try:
                (folder / "data").write_bytes(data)
                with pytest.raises(OSError, match="busy"):  # a mounted disk is not for serving
                    Target(rdma_address, 0, file=disk)
            finally:
                run(["umount", folder], check=True)
            run(["e2fsck", "-fn", disk], check=True)
        io = [seen for seen in target.commands if seen.queue_id]
    assert {seen.status for seen in io} == {Status.SUCCESS}
    assert {IOOpcode.FLUSH, IOOpcode.DATASET_MANAGEMENT} <= {seen.command.opcode for seen in io}
    run(["debugfs", "-R", f"dump data {tmp_path / 'copy'}", image], check=True)
    assert (tmp_path / "copy").read_bytes() == data


def test_fio_verifies_data_of_every_size_and_way_of_transfer(rdma_address):
    with Target(rdma_address, 0, size=8 << 20) as target:
        with lab.KernelHost() as host:
            host.connect(target)
            disk = host.device()
            job = f"--filename={disk} --direct=1 --ioengine=libaio --iodepth=32 --rw=randwrite"
            sizes = "--bssplit=512/25:4k/40:12k/20:128k/10:1m/5"
            verify = "--verify=crc32c --verify_fatal=1 --verify_state_save=0"
            run(["fio", *f"--name=verify --thread {job} {sizes} {verify}".split()], check=True)
            health = json.loads(run(["nvme", "smart-log", disk, "-o", "json"], check=True).stdout)
        commands = [seen.command for seen in target.commands if seen.queue_id]
    writes = [command for command in commands if command.opcode == IOOpcode.WRITE]
    assert {command.sgl.type for command in writes} >= {0x01, 0x4F}
    assert int(health["host_write_commands"]) == len(writes)
    assert "error" not in host.log.lower()


def test_the_kernel_meets_each_fault_and_recovers(scripted_target):
    target, data, lba = scripted_target, os.urandom(4096), 5000
    target.namespaces[0].write(lba, data)
    with lab.KernelHost() as host:
        host.connect(target)
        disk = host.device()
        cut = target.on(IOOpcode.READ, lba=lba, times=1).disconnect()
        assert read_directly(disk, lba * 512) == data
        assert cut.hits == 1
        wait_until(lambda: "Successfully reconnected" in host.log)

        with target.on(IOOpcode.READ, lba=lba).fail(Status.UNRECOVERED_READ_ERROR):
            with pytest.raises(OSError, match=os.strerror(errno.ENODATA) + "|Input/output"):
                read_directly(disk, lba * 512)
            assert "sct 0x2 / sc 0x81" in host.log

        target.on(IOOpcode.READ, lba=lba + 1, times=1).corrupt(3)
        damaged = read_directly(disk, lba * 512)
        assert [at for at in range(4096) if damaged[at] != data[at]] == [515]

        added = target.add_namespace(size=1 << 20, block_size=4096)
        wait_until(lambda: len(host.devices) == 2)
        target.remove_namespace(added)
        wait_until(lambda: len(host.devices) == 1)

        target.on(AdminOpcode.KEEP_ALIVE).call(lambda seen: None).wait(timeout=20)
    assert len({seen.controller_id for seen in target.commands}) == 2


@pytest.mark.needs("infiniband_cm")
def test_the_kernel_logs_each_reject_status(scripted_target, kernel_host):
    for status in CMStatus:
        with scripted_target.reject(status), pytest.raises(lab.LabError, match="reset") as no:
            kernel_host.connect(scripted_target)
        # Linux 6.1 has no name for the last one.
        name = "" if status == CMStatus.INVALID_CONTROLLER_ID else f"{status.text})"
        line = f"Connect rejected: status 28 (consumer defined) nvme status {int(status)} ({name}"
        assert line.lower() in str(no.value).lower()
    assert len(scripted_target.requests) == 9
