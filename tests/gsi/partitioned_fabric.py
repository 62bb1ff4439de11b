"""For real InfiniBand with partitions. pytest collects this file only when it is named.

docs/gsi.md says how to run it.
"""

import os

import pytest

import rdmapy
from rdmapy import gsi
from tests.support.gsi import GET

pytestmark = pytest.mark.device


def setting(name):
    assert os.environ.get(name), f"set {name}; see docs/gsi.md"
    return os.environ[name]


def pkeys(name):
    return [int(word, 0) for word in setting(name).split(",")]


@pytest.fixture
def remote():
    address = setting("RDMAPY_GSI_PEER")
    return int(address) if address.isdecimal() else address


@pytest.fixture
def open_port():
    name, _, number = os.environ.get("RDMAPY_GSI_PORT", "").partition(":")
    with rdmapy.open_device(name or None) as device:
        yield lambda: gsi.GsiPort(device, int(number) if number else None)


def test_every_valid_entry_has_a_queue_pair(open_port):
    with open_port() as port:
        table = port._device.port(port._port).pkeys
        assert port.failures == {}
        assert port.pkeys == tuple(pkey for pkey in table if pkey & 0x7FFF)


def test_the_peer_answers_on_the_partitions_that_it_shares(open_port, remote):
    with open_port() as port:
        for pkey in pkeys("RDMAPY_GSI_SHARED"):
            assert port.request(remote, GET, pkey=pkey).pkey & 0x7FFF == pkey & 0x7FFF


def test_the_peer_is_silent_on_the_partitions_that_it_lacks(open_port, remote):
    with open_port() as port:
        port.request(remote, GET, pkey=pkeys("RDMAPY_GSI_SHARED")[0])
        for pkey in pkeys("RDMAPY_GSI_NOT_SHARED"):
            with pytest.raises(rdmapy.TimedOut, match="did not respond"):
                port.request(remote, GET, pkey=pkey, timeout=1)


def test_a_queue_pair_hears_only_its_own_partition(open_port):
    with open_port() as sender, open_port() as receiver:
        local = sender._device.port(sender._port)
        here = rdmapy.Path(lid=local.lid, gid=local.gids[0].address)
        full = [partition for partition in receiver.partitions if partition.pkey & 0x8000]
        assert len(full) > 1, "the local port must be a full member of two partitions"
        for target in full[:2]:
            for source in full[:2]:
                sender.send(here, GET, pkey=source.pkey, qp_number=target.qp_number)
            assert receiver.receive(timeout=5).pkey == target.pkey
            with pytest.raises(rdmapy.TimedOut):
                receiver.receive(timeout=0.5)
