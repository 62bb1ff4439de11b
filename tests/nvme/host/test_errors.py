import pickle

import pytest

import rdmapy
from rdmapy import RejectReason, nvme
from rdmapy.cm.events import CMEventType
from rdmapy.cm.rejects import event_error


def rejected(reason, data):
    plain = event_error(CMEventType.REJECTED, reason, data.ljust(148, b"\0"), ("192.0.2.7", 4420))
    return nvme.ConnectRejected.decode(plain)


@pytest.mark.parametrize("status", range(1, 11))
def test_a_reject_reads_like_the_kernel_s_line(status):
    error = rejected(RejectReason.CONSUMER_DEFINED, bytes([0, 0, status, 0]))
    assert str(error).splitlines()[0] == (
        "192.0.2.7:4420 rejected the connection: reason 28 (consumer defined), "
        f"NVMe status {status} ({nvme.CMStatus(status).text})."
    )
    assert (error.nvme_status, error.retryable) == (status, status == 6)
    assert isinstance(error, ConnectionRefusedError)


@pytest.mark.parametrize(("reason", "data"), [(28, b""), (28, b"busy"), (4, b"\0\0\2\0")])
def test_other_private_data_is_no_nvme_status(reason, data):
    assert rejected(reason, data).nvme_status is None


def test_errors_cross_a_process_pool_with_their_numbers():
    completion = nvme.Completion(status=nvme.Status(0x182), result=0x10100, do_not_retry=True)
    error = nvme.CommandError(nvme.ConnectCommand().to_command(), completion, queue_id=0)
    copy = pickle.loads(pickle.dumps(error))
    assert (copy.status, copy.field, str(copy)) == (0x182, "subsystem_nqn", str(error))
    assert pickle.loads(pickle.dumps(rejected(28, b"\0\0\2\0"))).nvme_status == 2
    assert isinstance(copy, rdmapy.RdmaError)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"subsystem": ""}, ValueError),
        ({"host_nqn": b"host"}, TypeError),
        ({"io_queues": -1}, ValueError),
        ({"queue_depth": 0}, ValueError),
        ({"keep_alive": -1}, ValueError),
        ({"keep_alive": float("nan")}, ValueError),
        ({"keep_alive": "5"}, TypeError),
    ],
)
def test_connect_checks_its_arguments_before_it_needs_a_device(options, kind):
    with pytest.raises(kind, match=next(iter(options))):
        nvme.connect("192.0.2.1", **{"subsystem": "nqn.2026-12.test:open", **options})
