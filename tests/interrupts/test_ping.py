import gc

import pytest

from rdmapy.ping.client import Client
from tests.support.interrupts import INTERRUPTED, Sweep
from tests.support.ping import our_server
from tests.support.resources import no_leaks


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_interrupted_client_leaves_no_session(rdma_address):
    def visit():
        with Client(*server.address, timeout=10) as client:
            return client.ping(10)

    with no_leaks(), our_server(rdma_address) as server:
        visit()
        for attempt in Sweep(skip=("verbs", "cm", "buffers", "_base")):
            seconds = attempt(visit)
        assert seconds is not INTERRUPTED
        gc.collect()
