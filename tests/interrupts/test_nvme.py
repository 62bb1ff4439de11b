import contextlib
import itertools

import pytest

import rdmapy
from rdmapy import lab, nvme
from tests.support.interrupts import interrupted


@pytest.fixture
def slow_controller(rdma_link):
    """Its target fetches the data of a write long after the host has sent the command."""
    with (
        lab.KernelTarget(rdma_link.b.address, inline_size=0) as target,
        nvme.connect(target.address, subsystem=target.subsystem, keep_alive=None) as controller,
    ):
        rdma_link.b.set(delay=0.02)
        yield controller


def test_an_interrupted_write_never_stores_the_data_of_the_next(slow_controller):
    ns = slow_controller.namespace(1)
    for point in itertools.count(1):
        lba = 2 * point
        reached, _ = interrupted(point, lambda lba=lba: ns.write(lba, b"A" * 512))
        with contextlib.suppress(rdmapy.Disconnected):
            ns.write(lba + 1, b"B" * 512)
        if not slow_controller.connected:
            slow_controller.reconnect()
        assert ns.read(lba) in (bytes(512), b"A" * 512)
        if not reached:
            break
