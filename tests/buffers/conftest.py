import pytest

from tests.support.verbs import Rig


@pytest.fixture
def rig(rdma_device):
    rig = Rig(rdma_device)
    yield rig
    rdma_device.close()
