"""`rdmapy doctor HOST`."""

import json
from functools import partial

import pytest

import rdmapy
from tests.doctor import faults
from tests.doctor.patient import Report
from tests.support.processes import invoke_cli

pytestmark = pytest.mark.lab_only


@pytest.mark.needs("gsi")
def test_a_peer_with_no_program_passes_every_step(rdma_link):
    report = Report.of(rdma_link.b.address, "--strict")
    assert report.status == 0, report
    assert f"from {rdma_link.a.address} on {rdma_link.a.device}" in report.find("resolve", "ok")
    for check in ("route", "peer-cm", "peer-gsi", "loss", "mtu"):
        assert rdma_link.b.address in report.find(check, "ok")


@pytest.mark.needs("gsi")
def test_an_ordinary_user_skips_only_what_needs_a_privilege(observe, rdma_address):
    (report,) = observe([faults.become_nobody], partial(Report.of, rdma_address))
    assert report.status == 0, report
    assert report.find("peer-cm", "ok")
    assert report.find("peer-gsi", "skipped", "CAP_NET_RAW")
    assert report.find("loss", "ok")
    assert "ping_group_range" in report.find("mtu", "skipped")


@pytest.mark.parametrize(
    ("host", "words"), [("198.19.0.9", "no route"), ("no-such-host.invalid", "cannot resolve")]
)
def test_a_host_that_does_not_resolve_fails_in_the_words_of_connect(host, words):
    report = Report.of(host)
    assert report.status == 1
    assert words in report.find("resolve", "failed")
    with pytest.raises(rdmapy.AddressError, match=words):
        rdmapy.connect(host, 1)


@pytest.mark.needs("gsi")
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


def test_a_lossy_path_is_a_warning_and_is_not_taken_for_a_small_mtu(rdma_link):
    rdma_link.b.set(loss=0.08)
    with rdmapy.listen(rdma_link.b.address, 0) as listener:
        report = Report.of(rdma_link.b.address, "--timeout", 20)
        with pytest.raises(rdmapy.TimedOut):
            listener.get_request(timeout=0)
    assert report.status == 0, report
    assert " of 200 " in report.find("loss", "warning", "loses packets")
    assert [each["check"] for each in report.findings if each["level"] == "warning"] == ["loss"]


@pytest.mark.needs("roce")
def test_a_slow_path_is_not_taken_for_a_lossy_one(rdma_link):
    rdma_link.set(delay=0.06, mtu=1500)
    report = Report.of(rdma_link.b.address, "--strict")
    assert report.status == 0, report
    assert report.find("loss", "ok")
    assert report.find("mtu", "ok", "1024")


@pytest.mark.needs("roce")
def test_differing_mtus_are_seen_from_either_end_and_fail_a_strict_run(rdma_link):
    rdma_link.b.set(mtu=1500)
    done = invoke_cli("doctor", "--strict", "--json", rdma_link.b.address)
    document = json.loads(done.stdout)
    assert (done.returncode, document["ok"]) == (1, False)
    from_larger, from_smaller = Report(1, document["findings"]), Report.of(rdma_link.a.address)
    assert "carries only 1024" in from_larger.find("mtu", "warning", "up to 4096 bytes")
    assert "seems to send larger" in from_smaller.find("mtu", "warning", "up to 1024 bytes")
    assert from_larger.find("loss", "ok")
    assert from_smaller.status == 0


@pytest.mark.needs("iwarp")
def test_on_iwarp_it_asks_by_tcp_and_gives_up_in_time(rdma_link):
    report = Report.of(rdma_link.b.address, "--strict")
    assert report.status == 0, report
    assert report.find("peer-cm", "ok", "answers TCP")
    assert report.find("peer-gsi", "skipped", "iWARP has no GSI")
    assert report.find("loss", "ok", "ICMP echoes")
    assert "gids" not in [finding["check"] for finding in report.findings]
    rdma_link.set(loss=1)
    report = Report.of(rdma_link.b.address, "--timeout", 0.3)
    assert report.status == 1
    assert "a firewall may drop that TCP port" in report.find("peer-cm", "failed")
