import pytest

from rdmapy import gsi
from tests.support.gsi import Peer, Table


@pytest.fixture
def table():
    return Table([0xFFFF, 0, 0x8001, 0x0002])


@pytest.fixture
def port(rdma_device, table):
    with gsi.GsiPort(rdma_device, pkey_table=table, recv_depth=64) as port:
        yield port


@pytest.fixture
def peer(rdma_device, rdma_address):
    with Peer(rdma_device, rdma_address) as peer:
        yield peer
