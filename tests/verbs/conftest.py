import pytest

from tests.support.verbs import Rig


@pytest.fixture
def rig(rdma_device):
    rig = Rig(rdma_device)
    yield rig
    rdma_device.close()


@pytest.fixture
def no_periodic_wakeups(monkeypatch):
    """A waiter looks again four times a second, which would hide a wake-up that was lost."""
    monkeypatch.setattr("rdmapy._base.waiting._LONGEST_SLEEP", 60)
