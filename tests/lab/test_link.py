import contextlib
import time
from pathlib import Path

import dpkt
import pytest

from rdmapy import lab
from tests.support.processes import background, run
from tests.support.resources import wait_for_listener

PORT = 7301


@contextlib.contextmanager
def rping_server(link):
    with background(["rping", "-s", "-a", link.b.address, "-p", str(PORT)]):
        wait_for_listener(PORT)
        yield


def rping(link, count):
    client = ["rping", "-c", "-V", "-a", link.b.address, "-p", str(PORT), "-C", str(count)]
    return run(client, check=True, timeout=15)


def captured(path):
    with open(path, "rb") as file:
        return [
            (stamp, dpkt.ethernet.Ethernet(frame).ip) for stamp, frame in dpkt.pcap.Reader(file)
        ]


def test_capture_has_both_directions_with_true_times(rdma_link, tmp_path):
    began = time.time()
    with rping_server(rdma_link), rdma_link.capture(tmp_path / "link.pcap"):
        rping(rdma_link, 2)
    packets = captured(tmp_path / "link.pcap")
    assert {ip.src[-1] for _, ip in packets} == {1, 2}
    assert all({ip.data.sport, ip.data.dport} & {4791, PORT} for _, ip in packets)  # RoCE, iWARP
    assert all(began <= stamp <= time.time() for stamp, _ in packets)


def test_delay_holds_back_one_direction(rdma_link, tmp_path):
    rdma_link.b.set(delay=0.1)
    with rping_server(rdma_link), rdma_link.capture(tmp_path / "link.pcap"):
        rping(rdma_link, 1)
    packets = captured(tmp_path / "link.pcap")
    request, reply = (next(t for t, ip in packets if ip.src[-1] == end) for end in (1, 2))
    assert reply - request >= 0.1
    assert (rdma_link.a.delay, rdma_link.b.delay) == (0, 0.1)


def test_total_loss_lets_nothing_arrive(rdma_link, tmp_path):
    rdma_link.a.set(loss=1)
    with rdma_link.capture(tmp_path / "link.pcap"):
        run(["timeout", "1", "rping", "-c", "-a", rdma_link.b.address, "-p", str(PORT)])
    assert captured(tmp_path / "link.pcap") == []
    assert (
        "dropped 0," not in run(["tc", "-s", "qdisc", "show", "dev", rdma_link.a.interface]).stdout
    )


def test_each_device_follows_the_mtu_of_its_own_end(rdma_link):
    rdma_link.b.set(mtu=1500)
    for end, mtu in ((rdma_link.a, 4096), (rdma_link.b, 1024)):
        words = run(["ibv_devinfo", "-d", end.device], check=True).stdout.split()
        assert words[words.index("active_mtu:") + 1] == str(mtu)


@pytest.mark.lab_only
def test_closing_removes_the_faults_and_frees_the_link():
    with lab.Link(delay=0.001, loss=1, mtu=1500) as link:
        assert "netem" in run(["tc", "qdisc"], check=True).stdout
        with pytest.raises(lab.LabError, match="open already"), lab.Link():
            pass
    link.close()
    assert "netem" not in run(["tc", "qdisc"], check=True).stdout
    assert Path(f"/sys/class/net/{link.a.interface}/mtu").read_text() == "4200\n"
    with lab.Link() as again:
        assert again.a.device == link.a.device


@pytest.mark.lab_only
def test_a_link_that_was_broken_is_replaced():
    with lab.Link() as broken:
        run(["ip", "link", "set", broken.a.interface, "down"], check=True)
    with lab.Link() as link, rping_server(link):
        assert link.a.device != broken.a.device
        rping(link, 1)


@pytest.mark.lab_only
def test_the_kernel_keeps_the_modules_for_faulty_disks_and_odd_networks():
    disks = ["scsi_debug", "sd_mod", "null_blk", "loop", "dm_delay", "dm_flakey"]
    networks = ["macvlan", "bonding", "bridge", "sch_tbf", "sch_netem"]
    run(["modprobe", "--dry-run", "--all", *disks, *networks], check=True)


def test_link_opens_only_in_the_guest():
    with pytest.raises(lab.LabError, match="only in the lab"), lab.Link():
        pass


@pytest.mark.parametrize(
    "setting", [{"loss": 5}, {"loss": float("nan")}, {"delay": -1}, {"mtu": 100}], ids=str
)
def test_impossible_settings_are_refused(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be from"):
        lab.Link(**setting)
