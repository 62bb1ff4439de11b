import gc
import os

import pytest

import rdmapy
from rdmapy import ClosedError
from tests.support.verbs import SOON, Rig, Task, in_child, wait_for_sleepers

pytestmark = pytest.mark.concurrency


def test_a_child_cannot_use_or_destroy_what_it_inherited(rig):
    memory = bytearray(5)
    inbox, source = rig.keep(rig.pd.register(memory)), rig.buffer(b"after")
    received = rig.b.post_recv(inbox)
    batch = rig.a.prepare([rdmapy.Send(source)])
    waiter = Task(received.wait, timeout=60)
    wait_for_sleepers(rig.cq)

    def child():
        for use in (
            lambda: rig.a.post_send([]),
            lambda: rig.a.post_recv(inbox),
            lambda: inbox.view,
            batch.post,
            received.wait,
            rig.cq.poll,
            rig.a.query,
            rig.device.create_pd,
            rig.device.get_event,
        ):
            with pytest.raises(ClosedError, match="belongs to the parent process"):
                use()
        rig.b.close()
        rig.device.close()
        vars(rig).clear()
        gc.unfreeze()
        gc.collect()

    in_child(child)
    batch.post().wait(timeout=SOON)
    assert waiter.result().data == memory == b"after"


def test_traffic_goes_on_while_children_come_and_go(rig):
    memory = bytearray(8)
    target, source = rig.pd.register(memory, rdmapy.Access.REMOTE_WRITE), rig.buffer(8)
    qp, stop = rig.a, []

    def traffic():
        count = 0
        while not stop:
            count += 1
            source.view[:] = stamp = count.to_bytes(8, "big")
            qp.post_write(source, target.remote).wait(timeout=SOON)
            assert memory == stamp  # a fork must not move pages from under the device
        return count

    with target:
        task = Task(traffic)
        for _ in range(4):
            in_child(gc.collect)
        stop.append(True)
        assert task.result() > 0


@pytest.mark.needs("manual_connection")
def test_a_child_opens_the_device_anew_and_talks_to_its_parent(rig):
    inbox = rig.buffer(8)
    qp = rig.qp()
    parent_end, name, path = qp.endpoint, rig.device.name, os.pipe()

    def child():
        with rdmapy.open_device(name) as device:
            own = Rig(device)
            sender = own.qp()
            sender.connect(parent_end, ack_timeout=18)
            os.write(path[1], sender.endpoint.pack())
            sender.post_send(own.buffer(b"hello")).wait(timeout=SOON)

    received = qp.post_recv(inbox)
    connecting = Task(lambda: qp.connect(rdmapy.Endpoint.unpack(os.read(path[0], 100))))
    try:
        in_child(child)
    finally:
        os.close(path[1])
        connecting.join()
        os.close(path[0])
    assert received.wait(timeout=SOON).data == b"hello"
