import pytest

from rdmapy.nvme.wire.cm import CMReject, CMReply, CMRequest, CMStatus, reject_status
from tests.nvme.wire import captured


def test_the_default_request_is_the_one_linux_sends_for_an_admin_queue():
    assert CMRequest().pack() == captured.CM_REQUEST[:32]
    assert CMRequest.unpack(captured.CM_REQUEST) == CMRequest()


def test_request_and_reply_fields_lie_where_the_specification_puts_them():
    request = CMRequest(
        record_format=1, queue_id=2, host_rq_size=3, host_sq_size=4, controller_id=5
    )
    assert request.pack() == bytes.fromhex("0100 0200 0300 0400 0500") + bytes(22)
    assert CMReply(controller_rq_size=128).pack() == bytes.fromhex("0000 8000") + bytes(28)


def test_statuses_read_as_linux_logs_them():
    assert [CMStatus(number).text for number in range(1, 10)] == [
        "invalid length",
        "invalid record format",
        "invalid queue ID",
        "invalid host SQ size",
        "invalid host RQ size",
        "resource not found",
        "invalid IRD",
        "Invalid ORD",
        "invalid controller ID",
    ]


def test_a_status_is_found_in_padded_reject_data():
    assert reject_status(b"\0\0\2\0" + bytes(144)) is CMStatus.INVALID_RECORD_FORMAT
    assert CMReject(status=CMStatus.INVALID_HOST_SQ_SIZE).pack() == b"\0\0\4\0"


def test_an_unknown_status_is_kept():
    assert reject_status(b"\0\0\x63\0") == 99


@pytest.mark.parametrize("data", [b"", b"\0\0\2", bytes(148), b"busy" + bytes(144)])
def test_padding_and_other_protocols_hold_no_status(data):
    assert reject_status(data) is None
