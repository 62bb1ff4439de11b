import pytest

from rdmapy.cm.events import CMEventType
from rdmapy.cm.rejects import event_error
from rdmapy.ping import mtu


def diagnose(**changes):
    facts = {"size": 2048, "largest_echoed": 1024, "path_mtu": 4096, "server_mtu": None}
    return mtu.diagnose("peer", mtu.Evidence(**{**facts, "small_packets_pass": True, **changes}))


def test_a_live_peer_that_misses_only_larger_packets_is_a_mismatch():
    assert "carries 1024 and loses 2048" in str(diagnose())


def test_a_server_that_named_a_smaller_mtu_needs_no_other_evidence():
    assert "takes 1024" in str(diagnose(server_mtu=1024, small_packets_pass=False))


def test_a_switch_is_suspected_even_if_the_ports_agree():
    assert "the path to peer" in str(diagnose(server_mtu=4096))


def test_it_is_certain_only_if_the_server_is_known_to_be_awake():
    assert str(diagnose(server_answers=True)).startswith("MTU mismatch")
    assert str(diagnose()).startswith("probably an MTU mismatch, unless the server has hung")
    assert diagnose(server_answers=False) is None


def test_without_an_earlier_echo_it_is_only_probable():
    assert str(diagnose(largest_echoed=0)).startswith("probably")


@pytest.mark.parametrize(
    "changes",
    [{"small_packets_pass": False}, {"path_mtu": 1024}, {"size": 256, "largest_echoed": 128}],
    ids=["the peer is gone", "full packets have passed", "any path carries that"],
)
def test_other_failures_are_not_blamed_on_the_mtu(changes):
    assert diagnose(**changes) is None


def test_of_the_rejects_only_reason_26_is_a_mismatch():
    rejects = [event_error(CMEventType.REJECTED, n, b"", ("192.0.2.7", 1)) for n in range(1, 36)]
    (mismatch,) = filter(mtu.is_mismatch, rejects)
    assert mismatch.reason == 26
    assert "MTU" in str(mismatch)
