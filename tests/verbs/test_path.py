"""The choice of a GID, from tables such as adapters have and Soft-RoCE has not."""

from ipaddress import IPv6Address

import pytest

from rdmapy import AddressError, Gid, GidType
from rdmapy.verbs.path import as_gid, choose_gid

# A ConnectX lists each address twice: for RoCE v1, and then for v2.
ADDRESSES = ("fe80::1", "2001:db8::1", "192.0.2.1", "198.51.100.1")
ROCE = [
    Gid(2 * place + offset, as_gid("gid", address), kind, "eth0")
    for place, address in enumerate(ADDRESSES)
    for offset, kind in enumerate((GidType.ROCE_V1, GidType.ROCE_V2))
]


@pytest.mark.parametrize(
    ("wanted", "index"),
    [
        ({}, 5),
        ({"source": "2001:db8::1"}, 3),
        ({"peer": "198.51.100.9"}, 7),
        ({"peer": "2001:db8::9"}, 3),
        ({"peer": "fe80::9%eth0"}, 1),
    ],
    ids=str,
)
def test_roce_v2_and_the_address_nearest_the_peer_come_first(wanted, index):
    addresses = {name: as_gid(name, text) for name, text in wanted.items()}
    assert choose_gid(ROCE, **addresses).index == index


def test_an_address_of_another_namespace_or_a_self_assigned_one_comes_last():
    entries = [("192.0.2.1", None), ("169.254.0.9", "net1"), ("fe80::1", "net1")]
    entries += [("2001:db8::1", "net1"), ("192.0.2.51", "net1")]
    table = [Gid(n, as_gid("gid", a), GidType.ROCE_V2, name) for n, (a, name) in enumerate(entries)]
    assert [choose_gid(table[:count]).index for count in (5, 4, 3, 1)] == [4, 3, 1, 0]
    assert choose_gid(table, peer=as_gid("peer", "192.0.2.2")).index == 4


def test_a_roce_v1_peer_gets_a_roce_v1_gid():
    assert choose_gid(ROCE, peer=as_gid("peer", "192.0.2.9"), type=GidType.ROCE_V1).index == 4


def test_infiniband_uses_the_port_s_own_gid():
    table = [Gid(n, IPv6Address(f"fe80::2:{9 - n}"), GidType.INFINIBAND, None) for n in range(2)]
    assert choose_gid(table, peer=IPv6Address("fe80::2:8")).index == 0


def test_a_port_without_gids_says_so():
    with pytest.raises(AddressError, match="the port has no GID; its GIDs are: none"):
        choose_gid([])
