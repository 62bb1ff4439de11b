import pytest

from tests.support.on_bytes import Host, running


@pytest.fixture
def target():
    with running(ports=2, size=1 << 20) as target:
        yield target


@pytest.fixture
def host(target):
    return Host(target)


@pytest.fixture
def other(target):
    """Another host, on the other port."""
    return Host(target, port=1, number=2)
