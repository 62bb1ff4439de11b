"""`rdmapy doctor HOST`."""

from functools import partial

import pytest

import rdmapy
from tests.doctor import faults
from tests.doctor.patient import Report

pytestmark = pytest.mark.lab_only


def test_a_peer_with_no_program_passes_every_step(rdma_link):
    report = Report.of(rdma_link.b.address)
    assert report.status == 0, report
    assert f"from {rdma_link.a.address} on {rdma_link.a.device}" in report.find("resolve", "ok")
    for check in ("route", "peer-cm", "peer-gsi"):
        assert rdma_link.b.address in report.find(check, "ok")


def test_an_ordinary_user_skips_only_the_gsi(observe, rdma_address):
    (report,) = observe([faults.become_nobody], partial(Report.of, rdma_address))
    assert report.status == 0, report
    assert report.find("peer-cm", "ok")
    assert report.find("peer-gsi", "skipped", "CAP_NET_RAW")


@pytest.mark.parametrize(
    ("host", "words"), [("198.19.0.9", "no route"), ("no-such-host.invalid", "cannot resolve")]
)
def test_a_host_that_does_not_resolve_fails_in_the_words_of_connect(host, words):
    report = Report.of(host)
    assert report.status == 1
    assert words in report.find("resolve", "failed")
    with pytest.raises(rdmapy.AddressError, match=words):
        rdmapy.connect(host, 1)


def test_a_host_that_is_absent_is_told_from_one_without_rdma(observe, spare):
    neighbour = (
        f"neighbour replace {spare.neighbour} lladdr 02:00:00:00:00:02 dev {spare.interface}"
    )
    absent, absent_error, _, silent, silent_error = observe(
        [],
        partial(Report.of, spare.neighbour),
        partial(rdmapy.connect, spare.neighbour, 1),
        partial(faults.ip, neighbour),
        partial(Report.of, spare.neighbour, "--timeout", 0.5),
        partial(rdmapy.connect, spare.neighbour, 1, timeout=0.5),
    )
    assert absent.status == silent.status == 1
    assert "does not answer ARP" in absent.find("resolve", "failed", f"{spare.neighbour}: ")
    assert "does not answer ARP" in str(absent_error)
    assert silent.find("route", "ok")
    assert "UDP port 4791" in silent.find("peer-cm", "failed", "does not answer")
    assert "UDP port 4791" in str(silent_error)
    assert silent.find("peer-gsi", "failed", "does not answer")
