"""Traffic classes and ACK timeouts, and what a bond's failover does to a listener."""

import dpkt
import pytest

import rdmapy
from rdmapy import gsi, mad, nvme
from tests.support.connections import WAIT, connected, in_thread
from tests.support.hosts import in_child
from tests.support.processes import run, wait_until

pytestmark = [pytest.mark.device, pytest.mark.needs("datagrams")]

RC_OPCODES = range(0x20)


def classes_in(path, wanted=lambda opcode: True):
    """By the last byte of the sender's address."""
    classes = {}
    with open(path, "rb") as file:
        for _, frame in dpkt.pcap.Reader(file):
            if wanted((ip := dpkt.ethernet.Ethernet(frame).ip).udp.data[0]):
                classes.setdefault(ip.src[-1], set()).add(ip.tos)
    return classes


@pytest.mark.parametrize(("servers", "answered_in"), [(None, 104), (32, 32)])
def test_packets_are_marked_in_both_directions(rdma_link, tmp_path, servers, answered_in):
    with (
        rdma_link.capture(tmp_path / "link.pcap"),
        rdmapy.listen(rdma_link.b.address, 0, traffic_class=servers) as listener,
        in_thread(listener.accept, timeout=WAIT) as accepting,
        rdmapy.connect(*listener.address, traffic_class=104) as client,
        accepting.result() as server,
    ):
        client.send(b"there", timeout=WAIT)
        server.send(b"back", timeout=WAIT)
        assert (client.traffic_class, server.traffic_class) == (104, answered_in)
    assert classes_in(tmp_path / "link.pcap", RC_OPCODES.__contains__) == {
        1: {104},
        2: {answered_in},
    }


def test_nvme_is_marked_on_every_queue(rdma_link, tmp_path):
    with (
        rdma_link.capture(tmp_path / "link.pcap"),
        nvme.Target(rdma_link.b.address, 0, traffic_class=32) as target,
    ):
        nvme.discover(target.address, port=target.port, traffic_class=104)
        where = {"port": target.port, "subsystem": target.subsystem}
        with nvme.connect(target.address, traffic_class=104, ack_timeout=16, **where) as controller:
            controller.namespace(1).read(0)
    assert classes_in(tmp_path / "link.pcap", RC_OPCODES.__contains__) == {1: {104}, 2: {32}}


def test_datagrams_are_marked(rdma_link, tmp_path):
    get = mad.Mad(mgmt_class=0x0F, class_version=1, method=0x01, attribute_id=0x10)
    with (
        rdma_link.capture(tmp_path / "link.pcap"),
        rdmapy.open_device(rdma_link.a.device) as device,
        gsi.GsiPort(device, traffic_class=104) as port,
    ):
        port.request(rdma_link.b.address, get, timeout=WAIT)
    assert classes_in(tmp_path / "link.pcap")[1] == {104}


def test_each_side_has_its_ack_timeout(rdma_address):
    with (
        rdmapy.listen(rdma_address, 0, ack_timeout=17) as listener,
        in_thread(listener.accept, timeout=WAIT) as accepting,
        rdmapy.connect(*listener.address, ack_timeout=15) as client,
        accepting.result() as server,
    ):
        assert (client.qp.query().ack_timeout, server.qp.query().ack_timeout) == (15, 17)
    # The kernel adds the adapter's own delay, which shows only in short timeouts.
    with connected(rdma_address, client={"ack_timeout": 20}) as (_, server):
        assert server.qp.query().ack_timeout == 20


@pytest.mark.needs("roce")  # on InfiniBand the subnet manager has the last word
def test_an_id_and_a_plain_queue_pair_take_a_class(rdma_device, rdma_address):
    with rdmapy.CMChannel() as channel:
        cm_id = channel.create_id(traffic_class=104)
        cm_id.resolve_address(rdma_address, 1)
        channel.get_event(timeout=WAIT)
        cm_id.resolve_route()
        channel.get_event(timeout=WAIT)
        assert cm_id.path.traffic_class == 104
        gids = {gid.index: gid.address for gid in rdma_device.port(cm_id.path.port).gids}
        assert gids[cm_id.path.source_gid_index] == cm_id.path.gid  # it called its own address
    qp = rdma_device.create_pd().create_qp(rdmapy.QPType.RC, rdma_device.create_cq(1))
    qp.connect(qp.endpoint, traffic_class=104)
    assert qp.query().path.traffic_class == 104


@pytest.mark.parametrize("option", [{"traffic_class": 256}, {"ack_timeout": 32}])
def test_values_beyond_their_fields_are_refused(rdma_address, option):
    for call in (rdmapy.connect, rdmapy.listen):
        with pytest.raises(ValueError, match=f"{next(iter(option))} must be from 0 to"):
            call(rdma_address, 1, **option)


@pytest.mark.lab_only
def test_a_bond_s_failover_spares_a_listener_and_is_named_for_a_connection():
    def check():
        wait_until(lambda: address in rdmapy.local_addresses())
        with rdmapy.listen(address, 0) as listener, connected(address) as (old, _):
            ids = listener._core._ids
            [first] = ids
            run(["ip", "link", "set", "bond9", "type", "bond", "active_slave", "leg2"], check=True)
            wait_until(lambda: any(new is not first and new.address for new in ids.copy()))
            with in_thread(listener.accept, timeout=WAIT) as accepting:
                rdmapy.connect(*listener.address, wait_for_listener=True).close()
                accepting.result().close()
            wait_until(lambda: old._session.mailbox.address_moved)
            with pytest.raises(rdmapy.Disconnected, match="failover of a bond"):
                old.send(b"lost", timeout=60)

    # The kernel reports a failover only if the MAC address changes.
    address = "203.0.113.9"
    script = f"""modprobe bonding max_bonds=0
        ip link add bond9 type bond mode active-backup fail_over_mac active
        for n in 1 2; do ip link add leg$n type dummy; ip link set leg$n master bond9; done
        ip address add {address}/24 dev bond9; ip link set bond9 up
        rdma link add rxe_bond type rxe netdev bond9"""
    undoing = "rdma link delete rxe_bond; for n in bond9 leg1 leg2; do ip link del $n; done"
    try:
        run(["sh", "-ec", script], check=True)
        in_child(check)  # librdmacm never closes the device, and deleting it waits for that
    finally:
        run(["sh", "-c", undoing])
