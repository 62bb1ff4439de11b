"""The calls below those of multipath have sweeps of their own."""

import os

import pytest

from rdmapy import lab, nvme
from tests.support.interrupts import INTERRUPTED, Sweep
from tests.support.resources import no_leaks

pytestmark = pytest.mark.lab_only

ONLY = "nvme/multipath"


@pytest.fixture(scope="module")
def target():
    with lab.KernelTarget() as target:
        target.add_port()
        yield target


def connect(target, ports=2):
    addresses = [(port.address, port.port) for port in target.ports[:ports]]
    options = {"queue_depth": 2, "keep_alive": None, "quiesce_time": 0, "reconnect_delay": 0.01}
    return nvme.connect_paths(addresses, subsystem=target.subsystem, **options)


def test_an_interrupted_connect_or_close_leaves_nothing(target):
    connect(target, 1).close()  # the kernel makes a completion queue at first need, and keeps it
    with no_leaks():
        for attempt in Sweep(only=f"{ONLY}/multipath"):
            if (paths := attempt(lambda: connect(target, 1))) is not INTERRUPTED:
                attempt(paths.close)
                paths.close()


def test_interrupted_calls_leave_the_paths_usable_and_the_data_right(target):
    with connect(target) as paths:
        for attempt in Sweep(only=ONLY):
            attempt(lambda: paths.wait_until(lambda: paths.namespace(1).path))
        ns = paths.namespace(1)

        def write_and_read(data):
            ns.write(0, data)
            ns.submit_write(2, data).wait()  # elsewhere: no later write waits for a request
            ns.write_zeroes(1)
            return ns.read(0)

        for turn, attempt in enumerate(Sweep(only=ONLY)):
            old, new = os.urandom(512), os.urandom(512)
            assert attempt(lambda old=old: write_and_read(old)) in (INTERRUPTED, old)
            paths.pin(paths.paths[turn % 2])
            ns.write(0, new)
            assert ns.read(0) == new


def test_an_interrupted_failover_can_be_waited_for_again(scripted_target):
    scripted_target.add_port()
    scripted_target.namespaces[0].write(0, data := os.urandom(512))
    with connect(scripted_target) as paths:
        ns = paths.namespace(1)
        for attempt in Sweep(only=f"{ONLY}/request"):
            with scripted_target.on(nvme.IOOpcode.READ, times=1).fail(nvme.Status.ANA_TRANSITION):
                request = ns.submit_read(0)
                attempt(request.wait)
                assert request.wait().data == data
