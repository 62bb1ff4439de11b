"""Ports that are down, and addresses that are missing, moved or wrong."""

import errno
from functools import partial

import pytest

import rdmapy
from tests.doctor import faults
from tests.doctor.patient import Report, exchange, move_address_while_open, opened
from tests.support.processes import wait_until

pytestmark = pytest.mark.lab_only


@pytest.mark.parametrize(
    ("end", "cause", "fix"),
    [("far_end", "has no carrier", "cable"), ("interface", "is switched off", "ip link set")],
)
def test_a_port_that_is_down_says_why(observe, spare, end, cause, fix):
    faults.ip(f"link set {getattr(spare, end)} down")
    wait_until(lambda: "DOWN" in spare.read("state"))
    report, *errors = observe(
        [spare.alone],
        Report.of,
        opened,
        partial(rdmapy.connect, spare.neighbour, 1),
        partial(rdmapy.listen, "127.0.0.1", 0),
    )
    assert report.status == 2
    diagnosis = report.find("port", "failed", f"{spare.interface} {cause}")
    assert fix in diagnosis
    for error in errors:
        assert diagnosis.split() == str(error).split()[-len(diagnosis.split()) :], error


def test_a_spare_port_that_is_down_is_only_a_warning(observe, spare):
    faults.ip(f"link set {spare.far_end} down")
    wait_until(lambda: "DOWN" in spare.read("state"))
    report, error = observe([], Report.of, partial(rdmapy.connect, spare.neighbour, 1, timeout=0.3))
    assert report.status == 0
    assert isinstance(error, TimeoutError)
    assert str(error).endswith(report.find("port", "warning", spare.device))


def test_a_port_without_an_address_is_told_to_get_one(observe, spare):
    faults.ip(f"address del {spare.address}/24 dev {spare.interface}")
    report, error = observe([spare.alone], Report.of, partial(rdmapy.listen, spare.address, 0))
    assert report.status == 1
    diagnosis = report.find("address", "failed", "no routable IP address")
    assert f"ip address add ADDRESS/PREFIX dev {spare.interface}" in diagnosis
    assert diagnosis.replace("\n", " ") in str(error)


@pytest.mark.needs("roce")
def test_an_index_that_moves_leaves_a_hole_and_a_working_program(observe, spare):
    move = partial(
        move_address_while_open, spare.device, spare.interface, spare.address, "198.19.0.9"
    )
    ((before, after, traffic, refusal, report),) = observe([], move)
    assert after > before
    assert traffic == [(b"ping", b"hello")] * 2
    assert f"GID index {before} of port 1 is empty" in str(refusal)
    assert f"{after} (::ffff:{spare.address})" in str(refusal)
    assert report.status == 0
    diagnosis = report.find(
        "gids", "warning", f"{spare.device} port 1 has holes, at index {before}"
    )
    assert f"index {after} for ::ffff:{spare.address}" in diagnosis


def test_a_link_local_address_works_with_its_zone_and_asks_for_it_without():
    zoned = next(address for address in rdmapy.local_addresses() if address.endswith("%lab0"))
    bare = zoned.partition("%")[0]
    assert exchange(zoned) == b"hello"
    report = Report.of(zoned, "--source", zoned)
    assert report.status == 0, report
    assert report.find("peer-cm", "ok")

    with pytest.raises(rdmapy.AddressError, match="needs its zone") as caught:
        rdmapy.connect(bare, 1)
    report = Report.of(bare)
    assert report.status == 1
    assert zoned in str(caught.value)
    assert zoned in report.find("resolve", "failed", "needs its zone")


def test_a_source_that_is_not_local_gets_the_addresses_that_are(rdma_address):
    with pytest.raises(rdmapy.AddressError) as caught:
        rdmapy.connect(rdma_address, 1, source="198.19.0.9")
    report = Report.of(rdma_address, "--source", "198.19.0.9")
    assert report.status == 1
    diagnosis = report.find("source", "failed", "198.19.0.9 is not an address of this host")
    assert rdma_address in diagnosis
    assert str(caught.value).endswith(diagnosis)
    assert report.find("resolve", "skipped")


def test_a_port_taken_by_a_wildcard_is_called_in_use_not_foreign(rdma_address):
    for first, second in ((None, None), (None, rdma_address), (rdma_address, None)):
        with rdmapy.listen(first, 0) as taken, pytest.raises(rdmapy.AddressError) as caught:
            rdmapy.listen(second, taken.address[1])
        assert caught.value.errno == errno.EADDRINUSE
        assert "Another RDMA program" in str(caught.value)
