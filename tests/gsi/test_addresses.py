"""What InfiniBand needs and Soft-RoCE cannot show: LIDs, and the look-up of a GID."""

import dataclasses
from ipaddress import IPv4Address, IPv6Address

import pytest

from rdmapy import AddressError, Gid, GidType, LinkLayer, Path, Port, PortState, RouteError
from rdmapy._base import sysfs
from rdmapy.cm import addresses, sockaddr
from rdmapy.gsi import path_query
from rdmapy.gsi.addresses import direct_path
from tests.mad.packets import cm_frames, pcap, run, with_mad

OURS, THEIRS = IPv6Address("fec0::2:c903:1:1"), IPv6Address("fec0::2:c903:1:2")
INFINIBAND = Port(
    1, PortState.ACTIVE, LinkLayer.INFINIBAND, 4096, 4096, 100, 3, None, 1 << 30,
    (Gid(0, OURS, GidType.INFINIBAND, None),), (0xFFFF,),
)  # fmt: skip
ROCE = dataclasses.replace(INFINIBAND, link_layer=LinkLayer.ETHERNET)


@pytest.mark.parametrize(
    ("address", "port", "path"),
    [
        (12, INFINIBAND, Path(lid=12)),
        (Path(lid=12, service_level=3), INFINIBAND, Path(lid=12, service_level=3)),
        (str(THEIRS), INFINIBAND, Path(gid=THEIRS)),
        (THEIRS, INFINIBAND, Path(gid=THEIRS)),
        ("fe80::1", ROCE, Path(gid="fe80::1")),
        ("fe80::1%1", INFINIBAND, None),
        ("2001:db8::2", INFINIBAND, None),
        (THEIRS, ROCE, None),
        (IPv4Address("192.0.2.2"), INFINIBAND, None),
        ("storage-7", ROCE, None),
    ],
)
def test_only_hosts_and_ip_addresses_go_to_the_cm(address, port, path):
    assert direct_path(address, port) == path


def as_tshark_reads(mad, *fields):
    options = [word for field in fields for word in ("-e", f"infiniband.{field}")]
    capture = pcap([with_mad(cm_frames()[0], mad)])
    return run("tshark", "-r", "-", "-T", "fields", *options, data=capture).decode().split()


def test_tshark_reads_the_query_as_one_for_a_reversible_path():
    fields = [f"pathrecord.{name}" for name in ("sgid", "dgid", "reversible", "numbpath")]
    *gids, reversible, count, mask = as_tshark_reads(
        path_query.query(OURS, THEIRS), *fields, "sa.componentmask"
    )
    assert list(map(IPv6Address, gids)) == [OURS, THEIRS]
    assert [int(number, 0) for number in (reversible, count, mask)] == [1, 1, 0x180C]


def test_a_path_record_is_read_as_tshark_reads_it():
    response = dataclasses.replace(
        path_query.query(OURS, THEIRS), method=0x81, data=bytes(32) + bytes(range(101, 165))
    )
    fields = [f"pathrecord.{name}" for name in ("dlid", "sl", "hoplimit", "tclass", "flowlabel")]
    path = path_query.path_in(response, THEIRS)
    assert [int(number, 0) for number in as_tshark_reads(response, *fields)] == [
        path.lid, path.service_level, path.hop_limit, path.traffic_class, path.flow_label,
    ]  # fmt: skip


def test_a_gid_with_no_path_is_an_error():
    response = dataclasses.replace(path_query.query(OURS, THEIRS), method=0x81, status=0x0300)
    with pytest.raises(RouteError, match=f"no path to GID {THEIRS} .status 0x0300"):
        path_query.path_in(response, THEIRS)


def test_a_port_with_no_subnet_manager_says_so():
    with pytest.raises(RouteError, match="knows no subnet manager"):
        path_query.administrator("absent0", 1)


@pytest.fixture
def infiniband_in_sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(sysfs, "DEVICES", str(tmp_path))
    (folder := tmp_path / "hca0/ports/1").mkdir(parents=True)
    for name, text in {"link_layer": "InfiniBand", "sm_lid": "0x11", "sm_sl": "2"}.items():
        (folder / name).write_text(f"{text}\n")


def test_only_a_virtual_function_gives_the_administrator_a_gid(infiniband_in_sysfs):
    assert path_query.administrator("hca0", 1) == Path(lid=17, service_level=2)
    assert path_query.administrator("hca0", 1, OURS).gid == IPv6Address("fec0::200:0:0:2")


def test_infiniband_serves_loopback_but_is_still_no_peer_on_every_address(infiniband_in_sysfs):
    addresses.check_usable(sockaddr.parse("127.0.0.1", 1), "connect", wildcard_ok=False)
    with pytest.raises(AddressError, match="no RDMA device serves"):
        addresses.check_usable(sockaddr.parse("0.0.0.0", 1), "connect", wildcard_ok=False)
