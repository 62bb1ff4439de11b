"""What each failing event means, including those that only other fabrics raise."""

import errno
import pickle

import pytest

import rdmapy
from rdmapy import CMEventType, RejectReason
from rdmapy.cm.rejects import event_error

PEER = ("2001:db8::7", 4420)


@pytest.mark.parametrize("reason", RejectReason)
def test_every_reason_has_its_name_and_advice(reason):
    error = event_error(CMEventType.REJECTED, int(reason), bytes(148), PEER)
    headline, advice = str(error).split("\n")
    assert error.reason is reason
    assert (
        headline == f"[2001:db8::7]:4420 rejected the connection: reason {reason} ({reason.text})."
    )
    assert advice.endswith(".")


def test_an_unknown_reason_keeps_its_number():
    assert event_error(CMEventType.REJECTED, 999, b"", PEER).reason == 999


def test_a_peers_bytes_cannot_drive_a_terminal():
    error = event_error(CMEventType.REJECTED, 28, b"\x1b[2J", PEER)
    assert "1b 5b 32 4a" in str(error)
    assert "\x1b" not in str(error)


@pytest.mark.parametrize(
    ("code", "data", "retryable"),
    [
        (errno.ECONNREFUSED, b"no", False),
        (errno.ECONNREFUSED, b"", True),
        (errno.ECONNRESET, b"", True),
    ],
)
def test_iwarps_negative_status_is_no_reason(code, data, retryable):
    error = event_error(CMEventType.REJECTED, -code, data, PEER)
    assert (error.reason, error.status, error.private_data) == (None, -code, data)
    assert error.retryable is retryable


@pytest.mark.parametrize(
    ("kind", "status", "expected"),
    [
        (CMEventType.UNREACHABLE, -errno.ETIMEDOUT, rdmapy.Unreachable),
        (CMEventType.CONNECT_ERROR, -1, rdmapy.Unreachable),
        (CMEventType.ADDRESS_ERROR, -errno.ETIMEDOUT, rdmapy.AddressError),
        (CMEventType.ROUTE_ERROR, -errno.ETIMEDOUT, rdmapy.RouteError),
    ],
)
def test_other_failures_have_errors_of_their_own(kind, status, expected):
    error = event_error(kind, status, b"", PEER, datagram=True)
    assert type(error) is expected
    assert "[2001:db8::7]:4420" in str(error)


def test_a_rejection_survives_a_process_pool():
    error = event_error(CMEventType.REJECTED, 28, b"busy", PEER)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    assert copy.errno == errno.ECONNREFUSED


def test_too_much_private_data_is_refused_before_any_call():
    with pytest.raises(ValueError, match="at most"):
        rdmapy.connect("192.0.2.1", 1, private_data=bytes(256))
