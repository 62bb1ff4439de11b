"""The same 64-byte write in each Python binding. data_path.py runs this under null_provider.c.

Each binding is used in the quickest way that still looks at the status of every completion.
"""

from __future__ import annotations

import ctypes
import itertools
import json
import mmap
import sys
import time
from collections.abc import Callable
from typing import Any

BATCH, SIZE = 64, 64
Costs = dict[str, int]


def provider_variable(name: str) -> ctypes.c_ulong:
    return ctypes.c_ulong.in_dll(ctypes.CDLL(None), name)


def cost(step: Callable[[], object], writes: int = 1) -> int:
    """For one write. The least of five runs, which leaves out warming up and timer ticks."""
    seen, rounds, runs = provider_variable("null_requests"), 400 if writes == 1 else 20, []
    for _ in range(5):
        expected, began = seen.value + rounds * writes, time.perf_counter_ns()
        for _ in range(rounds):
            if step():
                raise SystemExit("a write failed")
        runs.append(time.perf_counter_ns() - began)
        if seen.value != expected:
            raise SystemExit("the provider did not get every write")
    return round(min(runs) / rounds / writes)


def pyverbs() -> Costs:
    from pyverbs.cq import CQ
    from pyverbs.device import Context, get_device_list
    from pyverbs.enums import IBV_QPT_RC, IBV_SEND_SIGNALED, IBV_WR_RDMA_WRITE
    from pyverbs.mr import MR
    from pyverbs.pd import PD
    from pyverbs.qp import QP, QPInitAttr
    from pyverbs.wr import SGE, SendWR

    context = Context(name=get_device_list()[0].name.decode())
    pd, cq = PD(context), CQ(context, 2 * BATCH)
    region, qp = MR(pd, 2 * SIZE, 0), QP(pd, QPInitAttr(qp_type=IBV_QPT_RC, scq=cq, rcq=cq))
    address, lkey, rkey = region.buf, region.lkey, region.rkey

    def write(flags: int = IBV_SEND_SIGNALED, after: Any = None) -> Any:
        made = SendWR(0, IBV_WR_RDMA_WRITE, 1, 0, [SGE(address, SIZE, lkey)], flags, after)
        made.set_wr_rdma(rkey, address)
        return made

    def chain(flags: int) -> list[Any]:
        """Last first. The list keeps the links alive."""
        links = itertools.repeat(flags, BATCH - 1)
        return list(itertools.accumulate(links, lambda after, f: write(f, after), initial=write()))

    one, quiet, loud = write(), chain(0), chain(IBV_SEND_SIGNALED)
    return {
        "new": cost(lambda: qp.post_send(write()) or cq.poll(1)[1][0].status),
        "prepared": cost(lambda: qp.post_send(one) or cq.poll(1)[1][0].status),
        "batch": cost(lambda: qp.post_send(quiet[-1]) or cq.poll(1)[1][0].status, BATCH),
        "batch_all_signaled": cost(
            lambda: qp.post_send(loud[-1]) or cq.poll(BATCH)[1][-1].status, BATCH
        ),
    }


def ibverbs() -> Costs:
    import ibverbs
    from ibverbs import SGE, SendWR

    context = ibverbs.get_device_list()[0].open()
    pd, cq, memory = context.alloc_pd(), context.create_cq(2 * BATCH), mmap.mmap(-1, 2 * SIZE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    region = pd.reg_mr(address, len(memory), ibverbs.AccessFlags.LOCAL_WRITE)
    qp = pd.create_qp(ibverbs.QPInitAttr(send_cq=cq, recv_cq=cq, qp_type=ibverbs.QPType.RC))
    opcode, signaled, rkey = ibverbs.WROpcode.RDMA_WRITE, ibverbs.SendFlags.SIGNALED, region.rkey

    def write(flags: int = signaled) -> Any:
        entries = [SGE(region, SIZE)]
        return SendWR(
            wr_id=0,
            sg_list=entries,
            opcode=opcode,
            send_flags=flags,
            remote_addr=address,
            rkey=rkey,
        )

    one = write()
    quiet, loud = [*(write(0) for _ in range(BATCH - 1)), one], [write() for _ in range(BATCH)]
    return {
        "new": cost(lambda: qp.post_send(write()) or cq.poll(1)[0].status),
        "prepared": cost(lambda: qp.post_send(one) or cq.poll(1)[0].status),
        "batch": cost(lambda: qp.post_send(quiet) or cq.poll(1)[0].status, BATCH),
        "batch_all_signaled": cost(lambda: qp.post_send(loud) or cq.poll(BATCH)[-1].status, BATCH),
    }


def rdmapy() -> Costs:
    import rdmapy

    def connected_qp(depth: int) -> rdmapy.QueuePair:
        qp = pd.create_qp(rdmapy.QPType.RC, cq, max_send_wr=depth, max_recv_wr=1)
        qp.connect(qp.endpoint)
        return qp

    def across(qps: list[rdmapy.QueuePair]) -> int:
        turns = itertools.cycle(qps)
        return cost(lambda: next(turns).post_write(local, remote).wait().status)

    def with_in_flight(count: int) -> int:
        backlog = provider_variable("null_backlog")
        while backlog.value < count:
            backlog.value += 1
            qp.post_write(local, remote)
        return cost(lambda: qp.post_write(local, remote) and cq.poll()[0].status)

    with rdmapy.open_device() as device:
        pd, cq = device.create_pd(), device.create_cq(2048)
        region, qp = pd.allocate(2 * SIZE, rdmapy.Access.REMOTE_WRITE), connected_qp(2048)
        local, remote = region[:SIZE], region[SIZE:].remote
        one, batch = (qp.prepare([rdmapy.Write(local, remote)] * n) for n in (1, BATCH))
        costs = {
            "new": cost(lambda: qp.post_write(local, remote).wait().status),
            "new_with_timeout": cost(lambda: qp.post_write(local, remote).wait(timeout=1).status),
            "prepared": cost(lambda: one.post().wait().status),
            "batch": cost(lambda: batch.post().wait().status, BATCH),
        }
        qps = [connected_qp(4) for _ in range(20)]
        costs["20_qps"] = across(qps)
        qps += [connected_qp(4) for _ in range(180)]
        costs["200_qps"] = across(qps)
        costs["100_in_flight"], costs["1000_in_flight"] = with_in_flight(100), with_in_flight(1000)
    return costs


if __name__ == "__main__":
    drivers = {driver.__name__: driver for driver in (pyverbs, ibverbs, rdmapy)}
    print(json.dumps(drivers[sys.argv[1]]()))
