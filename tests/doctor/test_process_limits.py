"""The locked-memory limit and fork."""

import resource
import signal
from functools import partial

import pytest

import rdmapy
from tests.doctor import faults
from tests.doctor.patient import Report, allocate, child_reads_registered_memory

pytestmark = pytest.mark.lab_only

KIB, MIB = 1 << 10, 1 << 20


@pytest.mark.parametrize(
    ("soft", "hard", "status", "fix"),
    [
        (64 * KIB, 64 * KIB, 1, "/etc/security/limits.conf"),
        (8 * MIB, resource.RLIM_INFINITY, 0, "`ulimit -l unlimited`, which needs no privilege"),
    ],
)
def test_a_low_locked_memory_limit_is_named_with_its_fix(observe, soft, hard, status, fix):
    setup = [partial(faults.limit_locked_memory, soft, hard), faults.become_nobody]
    report, error = observe(setup, Report.of, partial(allocate, 2 * soft))
    assert report.status == status
    diagnosis = report.find("memlock", "warning", f"limit is {soft} bytes")
    assert fix in diagnosis
    assert isinstance(error, rdmapy.RegistrationError)
    assert diagnosis[1:] in str(error)


def test_root_is_not_warned_of_a_limit_that_does_not_bind_it(observe):
    setup = [partial(faults.limit_locked_memory, 64 * KIB, 64 * KIB)]
    report, size = observe(setup, Report.of, partial(allocate, MIB))
    assert size == MIB
    assert report.find("memlock", "ok")


@pytest.mark.parametrize("value", ["1", "0"])
def test_fork_safe_is_a_warning_exactly_when_it_crashes_children(observe, value):
    setup = [partial(faults.set_variable, "RDMAV_FORK_SAFE", value)]
    report, child_status = observe(setup, Report.of, child_reads_registered_memory)
    if child_status == 0:  # later releases of libibverbs ignore it where the kernel copies
        assert report.find("fork", "ok")
    else:
        assert (value, child_status) == ("1", -signal.SIGSEGV)
        assert "Unset RDMAV_FORK_SAFE" in report.find("fork", "warning")


@pytest.mark.needs("roce")  # without netlink, libibverbs finds no provider for Soft-iWARP
def test_a_kernel_that_does_not_promise_to_copy_on_fork_is_a_warning(observe):
    (report,) = observe([faults.refuse_rdma_netlink], Report.of)
    assert report.status == 0
    assert "Linux 5.12" in report.find("fork", "warning")
