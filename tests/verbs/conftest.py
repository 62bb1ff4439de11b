import pytest

from rdmapy._base.waiting import LONGEST_SLEEP
from rdmapy._native import objects
from rdmapy.verbs import tracker  # noqa: F401  its import would undo `no_periodic_wakeups`
from tests.support.verbs import Rig


@pytest.fixture
def rig(rdma_device):
    rig = Rig(rdma_device)
    yield rig
    rdma_device.close()


@pytest.fixture
def no_periodic_wakeups(rdma_device, monkeypatch):
    """A waiter looks again four times a second, which would hide a wake-up that was lost."""
    monkeypatch.setattr("rdmapy._base.waiting.LONGEST_SLEEP", 60)
    objects.introduce(longest_sleep=60)
    yield
    objects.introduce(longest_sleep=LONGEST_SLEEP)
