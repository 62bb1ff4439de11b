import json
import os
from pathlib import Path

import pytest

from rdmapy import lab
from tests.support.processes import run, wait_until

HOST = "nqn.2026-12.test:host"


def nvme(verb, target, *options):
    where = ["-t", "rdma", "-a", target.address, "-s", str(target.port), "-q", HOST]
    return run(["nvme", verb, *where, *options])


def discovered(target):
    done = nvme("discover", target, "-o", "json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["records"]


def leftovers():
    return [
        *Path("/sys/kernel/config/nvmet").glob("*/*"),
        *Path("/sys/block").glob("loop*/loop"),
        *Path("/dev/shm").glob("nvme-*"),
    ]


@pytest.fixture
def kernel_host():
    run(["modprobe", "nvme-rdma"], check=True)


@pytest.mark.lab_only
def test_kernel_host_reads_what_the_backing_file_holds(kernel_host):
    with lab.KernelTarget("2001:db8::1", 4430, size=1 << 20, block_size=4096) as target:
        data = os.urandom(4096)
        with open(target.namespaces[0].path, "r+b") as backing:
            backing.write(data)
        assert nvme("connect", target, "-n", target.subsystem).returncode == 0
        try:
            [disk] = wait_until(lambda: list(Path("/dev").glob("nvme?n1")))
            assert Path(f"/sys/block/{disk.name}/queue/logical_block_size").read_text() == "4096\n"
            assert disk.read_bytes() == data + bytes((1 << 20) - 4096)
        finally:
            run(["nvme", "disconnect", "-n", target.subsystem], check=True)


@pytest.mark.lab_only
def test_discovery_follows_the_configuration_and_closing_leaves_nothing(kernel_host):
    with lab.KernelTarget(inline_size=8192) as target:
        target.add_subsystem("nqn.2026-12.test:ours", allowed_hosts=[HOST])
        target.add_subsystem("nqn.2026-12.test:theirs", allowed_hosts=["nqn.2026-12.test:other"])
        target.add_referral("192.0.2.9", 4421)
        second = target.add_namespace(size=4096)
        assert second.nsid == 2
        target.remove_namespace(second)

        target.stop()
        assert nvme("discover", target).returncode != 0
        target.start(inline_size=0)
        records = discovered(target)
        assert {r["subnqn"] for r in records if "test" in r["subnqn"]} == {
            target.subsystem,
            "nqn.2026-12.test:ours",
        }
        assert ("192.0.2.9", "4421") in {(r["traddr"], r["trsvcid"]) for r in records}
    assert leftovers() == []


def test_a_target_that_cannot_listen_leaves_nothing(kernel_target):
    before = leftovers()
    second = lab.KernelTarget(kernel_target.address, subsystem="nqn.2026-12.test:second")
    with pytest.raises(lab.LabError, match=r"could not listen on 192\.0\.2\.1, port 4420"), second:
        pass
    assert leftovers() == before


def test_target_opens_only_in_the_guest():
    with pytest.raises(lab.LabError, match="only in the lab"), lab.KernelTarget():
        pass


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"address": "somewhere"}, "IPv4 or IPv6"),
        ({"port": 0}, "port"),
        ({"subsystem": "../ports"}, "NQN"),
        ({"block_size": 520}, "block_size"),
        ({"size": 1000}, "multiple of 512"),
    ],
)
def test_impossible_targets_are_refused(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        lab.KernelTarget(**arguments)
