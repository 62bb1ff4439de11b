import pytest

from tests.support.verbs import Rig


def pytest_itemcollected(item):
    # An object whose constructor was interrupted is closed by its finalizer, which says so.
    item.add_marker(pytest.mark.filterwarnings("ignore::ResourceWarning"))
    item.add_marker(pytest.mark.timeout(300))


@pytest.fixture
def rig(rdma_device):
    return Rig(rdma_device)
