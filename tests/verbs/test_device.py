"""Devices, their ports and their events."""

import ctypes
import re
from pathlib import Path

import pytest

import rdmapy
from rdmapy import ClosedError, DeviceEvent, DeviceEventType, GidType, LinkLayer, PortState
from rdmapy._native import address_of
from tests.support.c_peers import compile_c
from tests.support.processes import run
from tests.support.verbs import SOON, Rig, Task, connect

OVERRUN = compile_c(Path(__file__).with_name("overrun.c"), "-shared", "-fPIC")


def test_a_device_is_described_as_ibv_devinfo_describes_it(rdma_device):
    text = run(["ibv_devinfo", "-v", "-d", rdma_device.name], check=True).stdout
    facts = dict(reversed(re.findall(r"^\s*(\w+):\s+(\S+)", text, re.MULTILINE)))
    limits, port = rdma_device.limits, rdma_device.ports[0]

    assert rdma_device.name in rdmapy.list_devices()
    assert rdma_device.guid == int(facts["node_guid"].replace(":", ""), 16)
    assert (limits.max_qps, limits.max_qp_wr) == (int(facts["max_qp"]), int(facts["max_qp_wr"]))
    assert (port.mtu, port.lid) == (int(facts["active_mtu"]), int(facts["port_lid"]))
    assert f"PORT_{port.state.name}" == facts["state"]
    assert port.link_layer.name == facts["link_layer"].upper()
    sysfs = Path("/sys/class/infiniband", rdma_device.name, "ports/1")
    assert port.pkeys[:1] == tuple(int(key.read_text(), 16) for key in sysfs.glob("pkeys/0"))
    assert port.rate_gbps == float((sysfs / "rate").read_text().split()[0])


@pytest.mark.needs("roce")
@pytest.mark.lab_only
def test_an_endpoint_prefers_the_ipv4_address(rig, rdma_address):
    port, endpoint = rig.device.port(), rig.qp().endpoint
    assert (port.state, port.link_layer) == (PortState.ACTIVE, LinkLayer.ETHERNET)
    assert f"::ffff:{rdma_address}" in map(str, port.gids)
    assert (str(endpoint.gid.ipv4_mapped), endpoint.gid_type) == (rdma_address, GidType.ROCE_V2)


def test_an_unknown_name_lists_the_devices_that_exist(rdma_device):
    with pytest.raises(rdmapy.RdmaUnavailable, match=f"no RDMA device 'nope'.*{rdma_device.name}"):
        rdmapy.open_device("nope")


def test_closing_a_device_spares_what_was_made_through_another(rig):
    with rdmapy.open_device(rig.device.name) as second:
        other = Rig(second)
        a, b = connect(rig.qp(), other.qp())
        received = a.post_recv([])
        b.post_send([]).wait(timeout=SOON)
    assert (b.closed, a.closed) == (True, False)
    assert received.wait(timeout=SOON).done


@pytest.mark.needs("roce")
def test_port_events_arrive_while_the_program_waits(rdma_link):
    def await_event(kind):
        while (event := device.get_event(timeout=SOON)).type != kind:
            pass
        assert event == DeviceEvent(kind, port=1)

    with rdmapy.open_device(rdma_link.a.device) as device:
        address = ["198.51.100.77/32", "dev", rdma_link.a.interface]
        run(["ip", "address", "add", *address], check=True)
        try:
            await_event(DeviceEventType.GID_CHANGE)
            assert "::ffff:198.51.100.77" in map(str, device.port().gids)
        finally:
            run(["ip", "address", "del", *address], check=True)


def test_a_wait_for_an_event_ends_with_its_timeout_or_a_close(rdma_device, no_periodic_wakeups):
    waiter = Task(rdma_device.get_event)
    with pytest.raises(rdmapy.TimedOut):
        rdma_device.get_event(timeout=0.1)
    rdma_device.close()
    with pytest.raises(ClosedError):
        waiter.result()


@pytest.mark.lab_only
def test_a_completion_queue_that_fails_ends_the_work_on_it(rig, no_periodic_wakeups):
    cq = rig.keep(rig.device.create_cq(2))
    srq = rig.keep(rig.pd.create_srq(cq))
    a, _ = connect(rig.qp(cq=cq), rig.qp())
    stranded = [a.post_recv([]), srq.post_recv([])]

    # No post of ours can overrun the queue, so these go round the library.
    overrun = ctypes.CDLL(OVERRUN).post_empty_writes
    assert overrun(ctypes.c_void_p(address_of(a._handle.pointer)), 16) == 0

    assert rig.device.get_event(timeout=SOON).type == DeviceEventType.CQ_ERROR
    for work in stranded:
        with pytest.raises(rdmapy.CompletionError, match=r"completion queue failed|CQ error"):
            work.wait(timeout=SOON)
