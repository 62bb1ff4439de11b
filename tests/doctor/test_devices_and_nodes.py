"""A host or a container that lacks a piece of RDMA. Doctor and the library say the same."""

import json
import shlex
from functools import partial
from pathlib import Path

import pytest

import rdmapy
from rdmapy.lab import guest
from tests.doctor import faults
from tests.doctor.patient import Report, opened
from tests.support.processes import RDMAPY, invoke_cli, run, wait_until

pytestmark = pytest.mark.lab_only

DEVICE = guest.own_device()


def assert_unavailable(report, check, error, *words):
    assert isinstance(error, rdmapy.RdmaUnavailable)
    assert report.status == 2
    assert report.find(check, "failed", str(error).partition(".\n")[0]) == str(error)
    for word in words:
        assert word in str(error)


def test_missing_libraries_name_their_packages(tmp_path):
    rdmapy.list_devices()
    maps = Path("/proc/self/maps").read_text().split()
    folder = next(Path(word).parent for word in maps if "/libibverbs.so" in word)
    (tmp_path / "upper").mkdir()
    (tmp_path / "work").mkdir()
    script = f"""
        mount -t overlay -o lowerdir={folder},upperdir=upper,workdir=work none {folder}
        rm {folder}/libibverbs.so* {folder}/librdmacm.so*
        exec {shlex.join(RDMAPY)} doctor --json
    """
    done = run(["unshare", "--mount", "sh", "-ec", script], cwd=tmp_path)
    report = Report(done.returncode, json.loads(done.stdout)["findings"])
    assert report.status == 2
    assert "apt install libibverbs1" in report.find("library", "failed", "No such file")


def test_no_device_offers_the_lab_and_soft_roce(observe):
    setup = [partial(faults.hide, "/sys/class/infiniband", faults.NODES)]
    report, *errors = observe(setup, Report.of, opened, partial(rdmapy.connect, "192.0.2.1", 1))
    for error in errors:
        assert_unavailable(report, "device", error, "--lab", "modprobe rdma_rxe", "rdma link add")


def test_a_device_without_its_provider_names_the_package(observe):
    setup = [partial(faults.hide, "/etc/libibverbs.d")]
    report, listed, *errors = observe(
        setup, Report.of, rdmapy.list_devices, opened, partial(opened, DEVICE), rdmapy.CMChannel
    )
    assert listed == []
    for error in errors:
        assert_unavailable(report, "device", error, "no provider", "ibverbs-providers")


def test_a_container_without_nodes_is_told_which_to_pass(observe):
    report, error = observe([faults.keep_nodes], Report.of, opened)
    assert_unavailable(
        report, "device", error, f"--device /dev/infiniband/{faults.node_of(DEVICE)}"
    )


def test_a_container_with_some_nodes_can_use_those(observe, spare, rdma_address):
    report, default, by_name, by_address, devices = observe(
        [spare.alone],
        Report.of,
        opened,
        partial(opened, DEVICE),
        partial(rdmapy.listen, rdma_address, 0),
        partial(invoke_cli, "devices", "--json"),
    )
    assert (report.status, default) == (0, spare.device)
    diagnosis = report.find("device", "warning", f"{DEVICE} needs /dev/infiniband/uverbs")
    assert str(by_name) == diagnosis
    assert str(by_address).endswith(diagnosis)
    listed = {device["name"]: device for device in json.loads(devices.stdout)["devices"]}
    assert devices.returncode == 0
    assert listed[DEVICE]["error"]["message"] == diagnosis
    assert listed[spare.device]["ports"][0]["state"] == "active"


def test_plain_verbs_work_without_the_node_of_the_cm(observe, rdma_address):
    setup = [partial(faults.keep_nodes, faults.node_of(DEVICE))]
    report, name, error = observe(
        setup, partial(Report.of, rdma_address), opened, partial(rdmapy.connect, rdma_address, 1)
    )
    assert name == DEVICE
    assert_unavailable(report, "cm", error, "--device /dev/infiniband/rdma_cm")
    assert report.find("resolve", "skipped")


@pytest.mark.parametrize(
    ("check", "module", "hidden"),
    [
        ("cm", "rdma_ucm", ["/sys/class/misc"]),
        ("device", "ib_uverbs", ["/sys/class/infiniband_verbs", "/sys/module"]),
    ],
)
def test_a_module_that_is_not_loaded_is_named(observe, check, module, hidden):
    # The modules are in use, so what they make is taken away instead.
    nodes = [faults.node_of(DEVICE)] if check == "cm" else []
    setup = [partial(faults.keep_nodes, *nodes), partial(faults.hide, *hidden)]
    report, error = observe(setup, Report.of, rdmapy.CMChannel)
    assert_unavailable(report, check, error, f"modprobe {module}")


@pytest.mark.parametrize("check", ["device", "cm"])
def test_a_node_without_permission_is_not_called_missing(observe, check):
    nodes = {"device": faults.node_of(DEVICE), "cm": "rdma_cm"}
    setup = [partial(faults.keep_nodes, *nodes.values(), forbidden=nodes[check])]
    use = opened if check == "device" else rdmapy.CMChannel
    report, error = observe([*setup, faults.become_nobody], Report.of, use)
    chmod = f"chmod a+rw /dev/infiniband/{nodes[check]}"
    assert_unavailable(report, check, error, "user 65534 may not open", chmod)


def test_a_node_that_the_cgroup_forbids_is_told_from_its_mode(observe, tmp_path):
    node = faults.node_of(DEVICE)
    setup = [partial(faults.keep_nodes, node), partial(faults.deny_in_cgroup, node, tmp_path)]
    report, error = observe(setup, Report.of, opened)
    assert_unavailable(report, "device", error, "a volume is not enough")


def test_a_node_left_from_an_earlier_device_is_called_stale(observe):
    node = faults.node_of(DEVICE)
    report, error = observe([partial(faults.keep_nodes, node, stale=node)], Report.of, opened)
    assert_unavailable(report, "device", error, "is stale", "Restart the container")


# Its own interface may have the name of the host's, which only RoCE's GID tells apart.
@pytest.mark.parametrize(
    "interface", ["eth0", pytest.param("lab0", marks=pytest.mark.needs("roce"))]
)
def test_a_namespace_with_no_rdma_address_is_told_where_the_port_is(observe, interface):
    report, addresses, *errors = observe(
        [
            partial(faults.keep_nodes, faults.node_of(DEVICE), "rdma_cm"),
            partial(faults.enter_network_namespace, interface),
        ],
        Report.of,
        rdmapy.local_addresses,
        partial(rdmapy.listen, "198.19.0.2", 0),
        partial(rdmapy.connect, "198.19.0.3", 1),
    )
    assert (report.status, addresses) == (1, [])
    diagnosis = report.find("address", "failed", "lab0, which is in another network namespace")
    assert "--network host" in diagnosis
    for error in errors:
        assert isinstance(error, rdmapy.AddressError)
        assert f"is on {interface}, which has none" in str(error) or f"by {interface}" in str(error)
        assert diagnosis.replace("\n", " ") in str(error)


def test_a_namespace_that_was_given_no_device_is_told_so(observe):
    def set_mode(mode):  # refused until the kernel has disposed of every other namespace
        wait_until(lambda: run(["rdma", "system", "set", "netns", mode]).returncode == 0)

    set_mode("exclusive")
    try:
        report, error = observe([faults.enter_network_namespace], Report.of, opened)
    finally:
        set_mode("shared")
    assert_unavailable(report, "device", error, "rdma dev set DEVICE netns")
