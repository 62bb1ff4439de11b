import pytest

from rdmapy import nvme
from tests.support.collector import collector_off


@pytest.fixture
def target(scripted_target):
    scripted_target.add_port()
    return scripted_target


@pytest.fixture
def connect(target):
    """Unless a test is about the waits, they are short."""

    def connect(**options):
        options = {"quiesce_time": 0.1, "reconnect_delay": 0.1, "keep_alive": 60, **options}
        addresses = [(port.address, port.port) for port in target.ports]
        return nvme.connect_paths(addresses, subsystem=target.subsystem, **options)

    return connect


@pytest.fixture
def no_collection():
    """In the lab, a full collection can stop host and target for longer than a short keep-alive."""
    with collector_off():
        yield


@pytest.fixture
def paths(connect):
    with connect() as paths:
        yield paths
