import pytest

from rdmapy import lab, nvme


@pytest.fixture(scope="module")
def target(rdma_address):
    """One kernel target for a whole file, because making it costs more than most tests."""
    with lab.KernelTarget(rdma_address) as target:
        yield target


@pytest.fixture
def ctrl(target):
    with nvme.connect(target.address, subsystem=target.subsystem) as ctrl:
        yield ctrl


@pytest.fixture(scope="module")
def ns(target):
    """For tests that leave their controller as they found it."""
    with nvme.connect(target.address, subsystem=target.subsystem, keep_alive=None) as ctrl:
        yield ctrl.namespace(1)
