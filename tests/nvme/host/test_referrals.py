import pytest

import rdmapy
from rdmapy import nvme
from rdmapy.nvme.host.referrals import referred_service
from rdmapy.testing.nvme_target import subsystems_at


def referral(address, **fields):
    return nvme.DiscoveryEntry(
        subsystem_type=nvme.SubsystemType.REFERRAL, address=address, **fields
    )


@pytest.mark.parametrize(
    ("address", "asked", "source", "expected"),
    [
        (" 192.0.2.8", "192.0.2.7", "192.0.2.1", ("192.0.2.8", "192.0.2.1", False)),
        ("::ffff:192.0.2.8", "192.0.2.7", None, ("192.0.2.8", None, False)),
        ("0.0.0.0", "192.0.2.7", None, ("192.0.2.7", None, False)),
        ("::", "192.0.2.7", "192.0.2.1", ("192.0.2.7", "192.0.2.1", False)),
        ("::", "fe80::7%eth1", None, ("fe80::7%eth1", None, False)),
        ("FE80::8", "fe80::7%eth1", None, ("fe80::8%eth1", None, False)),
        ("fe80::8%theirs", "fe80::7%eth1", None, ("fe80::8%eth1", None, False)),
        ("fe80::8", "2001:db8::7", None, ("fe80::8", None, True)),
        ("2001:db8::8", "fe80::7%eth1", None, ("2001:db8::8", None, False)),
        ("2001:db8::8", "192.0.2.7", "192.0.2.1", ("2001:db8::8", None, True)),
    ],
)
def test_a_referral_is_read_in_its_context(address, asked, source, expected):
    service = referred_service(referral(address), asked, source)
    assert (service.host, service.source, service.optional) == expected


def test_only_ip_addresses_on_rdma_are_followed():
    for entry in referral("array"), referral("192.0.2.8", transport=nvme.Transport.TCP):
        assert referred_service(entry, "192.0.2.7", None) is None


def test_the_fixture_counts_the_subsystems_of_its_own_transport_address_and_port():
    others = [
        nvme.DiscoveryEntry(subsystem_nqn="a", address="192.0.2.8"),
        nvme.DiscoveryEntry(subsystem_nqn="b", address="192.0.2.7", service_id="4421"),
        nvme.DiscoveryEntry(subsystem_nqn="c", address="192.0.2.7", transport=nvme.Transport.TCP),
    ]
    for address in "192.0.2.7", "0.0.0.0":
        own = nvme.DiscoveryEntry(subsystem_nqn="own  ", address=address)
        assert subsystems_at(("192.0.2.7", 4420), [*others, own]) == {"own"}
    assert subsystems_at(("192.0.2.7", 4420), others) == {"a", "b", "c"}


@pytest.mark.lab_only
def test_referrals_are_followed_in_their_context(rdma_address):
    link_local = next(address for address in rdmapy.local_addresses() if "%" in address)
    with (
        nvme.Target(rdma_address, 0, subsystem="first") as first,
        nvme.Target(rdma_address, 0, subsystem="wildcard") as wildcard,
        nvme.Target("2001:db8::1", 0, subsystem="six") as six,
        nvme.Target(link_local, 0, subsystem="near") as near,
        nvme.Target(link_local, 0, subsystem="neighbour") as neighbour,
    ):
        first.add_referral("2001:db8:dead::1", 4420)
        first.add_referral("0.0.0.0", wildcard.port)
        first.add_referral(six.address, six.port)
        wildcard.add_referral("::", first.port)
        near.add_referral(link_local.partition("%")[0], neighbour.port)

        def subsystems(host, **options):
            entries = nvme.discover(host, follow_referrals=True, **options)
            return [e.subsystem_nqn for e in entries if e.subsystem_type == nvme.SubsystemType.NVM]

        found = subsystems(rdma_address, port=first.port, source=rdma_address)
        assert found == ["first", "wildcard", "six"]
        assert subsystems(link_local, port=near.port) == ["near", "neighbour"]


def test_the_host_id_goes_to_connect():
    with pytest.raises(TypeError, match="host_id"):
        nvme.discover("192.0.2.1", host_id="not a UUID")
