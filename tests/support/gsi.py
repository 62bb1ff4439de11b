"""A P_Key table that a test can change, and a plain UD queue pair to watch a GSI port with."""

import dataclasses

import rdmapy
from rdmapy import mad

GSI_QKEY = 0x80010000
GET = mad.Mad(mgmt_class=0x0F, class_version=1, method=0x01, attribute_id=0x10)


def numbered(number):
    return dataclasses.replace(GET, attribute_modifier=number)


def response_to(request, **changes):
    return dataclasses.replace(request, method=0x81, **changes)


def qp_of(port, pkey_index):
    return port._queues.lanes[pkey_index].qp


class Table(list):
    def __call__(self):
        return tuple(self)


class Peer:
    def __init__(self, device, address, depth=64):
        self.pd, self.cq = device.create_pd(), device.create_cq(2 * depth)
        self.qp = self.pd.create_qp(rdmapy.QPType.UD, self.cq, max_recv_wr=depth, qkey=GSI_QKEY)
        self.number = self.qp.number
        self.way = self.pd.create_address_handle(rdmapy.Path(gid=address))
        self.memory = self.pd.allocate(512 * (depth + 1))
        slots = [self.memory[512 * n : 512 * (n + 1)] for n in range(depth + 1)]
        self.outgoing = slots.pop()
        self.receives = [self.qp.post_recv(slot) for slot in slots]

    def receive(self, timeout=10):
        """The next MAD, and the queue pair that sent it."""
        work = self.receives[0].wait(timeout=timeout)
        arrived = mad.Mad.unpack(work.data), work.source_qp
        self.receives = [*self.receives[1:], self.qp.post_recv(work.buffer)]
        return arrived

    def send(self, data, qp_number):
        data = data.pack() if isinstance(data, mad.Mad) else data
        self.outgoing.view[: len(data)] = data
        to = rdmapy.Destination(self.way, qp_number, GSI_QKEY)
        self.qp.post_send(self.outgoing[: len(data)], to=to).wait(timeout=10)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.pd.close()
        self.cq.close()
