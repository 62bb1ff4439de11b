import os
import uuid
from pathlib import Path

import pytest

from rdmapy import lab, nvme
from rdmapy.lab import features
from tests.support.kernel_host import discovered, nvme_cli, read_directly
from tests.support.processes import run, wait_until


def leftovers():
    return [
        *Path("/sys/kernel/config/nvmet").glob("*/*"),
        *Path("/sys/block").glob("loop*/loop"),
        *Path("/dev/shm").glob("nvme-*"),
    ]


def test_kernel_host_reads_what_the_backing_file_holds(kernel_host):
    with lab.KernelTarget("2001:db8::1", 4430, size=1 << 20, block_size=4096) as target:
        data = os.urandom(4096)
        with open(target.namespaces[0].path, "r+b") as backing:
            backing.write(data)
        kernel_host.connect(target)
        disk = kernel_host.device()
        assert Path(f"/sys/block/{disk.name}/queue/logical_block_size").read_text() == "4096\n"
        assert disk.read_bytes() == data + bytes((1 << 20) - 4096)

        grown = target.resize_namespace(target.namespaces[0], 2 << 20)
        assert target.namespaces == (grown,)
        wait_until(lambda: Path(f"/sys/block/{disk.name}/size").read_text() == "4096\n")
        assert read_directly(disk, grown.size - 4096) == bytes(4096)


def test_linux_joins_two_ports_and_follows_their_states(kernel_target, kernel_host):
    a, b = kernel_target.ports[0], kernel_target.add_port("2001:db8::1")
    kernel_target.add_namespace(size=1 << 20, ana_group=7).path.write_bytes(b"7" * (1 << 20))
    b.set_ana_state(nvme.ANAState.INACCESSIBLE, group=7)
    assert (a.ana_state(group=7), b.ana_state()) == (nvme.ANAState.OPTIMIZED,) * 2
    first, second = kernel_host.connect(kernel_target), kernel_host.connect(b)
    disk = kernel_host.device(2)
    second.wait_for(nvme.ANAState.INACCESSIBLE, nsid=2)
    assert (kernel_host.device(1), disk) == kernel_host.devices
    assert first.controller_id != second.controller_id

    a.stop()
    b.set_ana_state(nvme.ANAState.NON_OPTIMIZED, group=7)
    assert read_directly(disk, 0) == b"7" * 4096
    first.wait_for("connecting")
    with pytest.raises(TimeoutError, match="did not become 'live' in time"):
        first.wait_for("live", timeout=0)
    a.start()
    first.wait_for("live")
    wait_until(lambda: "Successfully reconnected" in kernel_host.log)
    second.reset()
    second.disconnect()
    assert (kernel_host.paths, second.state) == ((first,), "deleted")

    kernel_host.close()
    kernel_target.close()
    assert leftovers() == []
    with pytest.raises(lab.LabError, match="closed"):
        b.start()


def test_a_block_device_is_served_as_it_is(kernel_target, kernel_host, tmp_path):
    (image := tmp_path / "image").write_bytes(data := os.urandom(8192))
    device = run(["losetup", "-f", "--show", "-b", "1024", image], check=True).stdout.strip()
    try:
        made = kernel_target.add_namespace(device=device)
        assert (made.size, made.block_size, made.path) == (8192, 1024, Path(device))
        kernel_host.connect(kernel_target)
        assert kernel_host.device(2).read_bytes() == data
        with pytest.raises(ValueError, match="resize it first"):
            kernel_target.resize_namespace(made, 16384)
        with pytest.raises(ValueError, match="must be a block device"):
            kernel_target.add_namespace(device=image)
        kernel_target.remove_namespace(made)
    finally:
        run(["losetup", "-d", device], check=True)


@pytest.mark.needs("nvme_authentication")
def test_linux_authenticates_with_the_secrets_that_were_set(kernel_target, kernel_host):
    me = kernel_host.host_nqn
    secrets = {
        "dhchap_secret": nvme.Secret.generate(),
        "dhchap_controller_secret": nvme.Secret.generate(),
    }
    how = {"hash": nvme.HashFunction.SHA384, "dh_group": nvme.DHGroup.FFDHE2048}
    kernel_target.set_secrets(me, **secrets, **how)
    with pytest.raises(lab.LabError, match="could not connect"):
        kernel_host.connect(kernel_target)
    Path("/dev/kmsg").write_text("Invalid DH-CHAP secret DHHC-1:00:hush:\n")
    assert "Invalid DH-CHAP secret (a secret)" in kernel_host.log
    kernel_host.connect(kernel_target, **secrets).disconnect()
    assert "hash hmac(sha384) dhgroup ffdhe2048" in kernel_host.log
    assert "controller authenticated" in kernel_host.log

    other = lab.KernelTarget(port=0, subsystem="nqn.2026-12.test:other", allowed_hosts=[me])
    with pytest.raises(lab.LabError, match="one set of secrets"), other:
        pass
    kernel_target.set_secrets(me, dhchap_secret=None)
    assert kernel_host.connect(kernel_target).state == "live"
    kernel_target.close()
    assert leftovers() == []


@pytest.mark.needs("nvme_reservations")
def test_a_namespace_takes_reservations_only_if_asked(kernel_target):
    kernel_target.add_namespace(reservations=True)
    with nvme.connect(kernel_target.address, subsystem=kernel_target.subsystem) as ctrl:
        assert [bool(ctrl.namespace(nsid).info.rescap) for nsid in (1, 2)] == [False, True]


def test_what_a_kernel_lacks_is_named(kernel_target, kernel_host, monkeypatch):
    for name in ("host_authenticates", "target_authenticates", "target_has_reservations"):
        monkeypatch.setattr(features, name, lambda: False)
    with pytest.raises(lab.LabError, match=r"target of Linux \S+ has no reservations"):
        kernel_target.add_namespace(reservations=True)
    with pytest.raises(lab.LabError, match=r"target of Linux \S+ has no authentication"):
        kernel_target.set_secrets(kernel_host.host_nqn, dhchap_secret=nvme.Secret.generate())
    with pytest.raises(lab.LabError, match=r"host of Linux \S+ has no authentication"):
        kernel_host.connect(kernel_target, dhchap_secret=nvme.Secret.generate())


@pytest.mark.lab_only
def test_an_xdist_worker_has_a_target_of_its_own(request, monkeypatch):
    monkeypatch.setenv("PYTEST_XDIST_WORKER", "gw1")
    request.addfinalizer(lambda: run(["ip", "address", "delete", "192.0.2.129/24", "dev", "lab0"]))
    with lab.KernelTarget() as another_workers:
        mine = request.getfixturevalue("kernel_target")
        for target in (mine, another_workers):
            nvme.connect(target.address, subsystem=target.subsystem).close()


def test_discovery_follows_the_configuration_and_closing_leaves_nothing(kernel_host):
    with lab.KernelTarget(inline_size=8192) as target:
        target.add_subsystem("nqn.2026-12.test:ours", allowed_hosts=[kernel_host.host_nqn])
        target.add_subsystem("nqn.2026-12.test:theirs", allowed_hosts=["nqn.2026-12.test:other"])
        target.add_referral("192.0.2.9", 4421)
        second = target.add_namespace(size=4096)
        assert second.nsid == 2
        target.remove_namespace(second)

        target.stop()
        assert nvme_cli("discover", kernel_host, target).returncode != 0
        target.start(inline_size=0)
        records = discovered(kernel_host, target)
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


@pytest.mark.parametrize("kind", [lab.KernelTarget, lab.KernelHost])
def test_they_open_only_in_the_guest(kind):
    with pytest.raises(lab.LabError, match="only in the lab"), kind():
        pass


def test_a_host_has_the_names_that_it_is_given_and_no_further_options():
    assert lab.KernelHost(host_id=uuid.UUID(int=1)).host_nqn.endswith("-000000000001")
    with pytest.raises(ValueError, match="no comma"):
        lab.KernelHost(host_nqn="nqn.2026-12.test:me,duplicate_connect")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"address": "somewhere"}, "IPv4 or IPv6"),
        ({"port": -1}, "port"),
        ({"subsystem": "../ports"}, "NQN"),
        ({"block_size": 520}, "block_size"),
        ({"size": 1000}, "multiple of 512"),
    ],
)
def test_impossible_targets_are_refused(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        lab.KernelTarget(**arguments)
