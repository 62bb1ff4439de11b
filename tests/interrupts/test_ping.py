import gc
import itertools

import pytest

from rdmapy.ping.client import Client
from tests.support.interrupts import Alarm, interrupted
from tests.support.ping import our_server
from tests.support.resources import no_leaks


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_interrupted_client_leaves_no_session(rdma_address):
    def visit():
        with Client(*server.address, timeout=10) as client:
            return client.ping(10)

    with no_leaks(), our_server(rdma_address) as server:
        visit()
        for point in itertools.count(1, 37):  # connecting is too slow to try every point
            reached, seconds = interrupted(point, visit)
            if not reached:
                break
        assert seconds is not Alarm
        gc.collect()
