"""Instructions for one send on a GSI port with one partition, and on one with 128.

Needs `--count-instructions`, which makes the guest's clock count one nanosecond an instruction.
The goal is a ratio of at most 1.1. Soft-RoCE's own work for the datagram is in every figure, so
the last column leaves out what a bare post on a UD queue pair costs.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Sequence

import rdmapy
from rdmapy import gsi, mad

GET = mad.Mad(mgmt_class=0x0F, class_version=1, method=0x01, attribute_id=0x10)
QKEY = 0x1234
SENDS = 128


def cost(send_all: Callable[[], None]) -> int:
    """The median of seven runs, so that a timer tick in one of them does not count."""
    send_all()
    runs = []
    for _ in range(7):
        start = time.perf_counter_ns()
        send_all()
        runs.append((time.perf_counter_ns() - start) // SENDS)
    return int(statistics.median(runs))


def bare_post(
    pd: rdmapy.ProtectionDomain, cq: rdmapy.CompletionQueue, path: rdmapy.Path, sink: int
) -> int:
    def send_all() -> None:
        for _ in range(SENDS):
            qp.post_send(buffer, to=to).wait()

    qp = pd.create_qp(rdmapy.QPType.UD, cq, qkey=QKEY)
    buffer = pd.allocate(mad.Mad.SIZE)
    with qp, buffer, pd.create_address_handle(path) as handle:
        to = rdmapy.Destination(handle, sink, QKEY)
        return cost(send_all)


def gsi_send(device: rdmapy.Device, address: str, sink: int, partitions: int, by: str) -> int:
    """Each send goes to the next partition, and is waited for."""
    table = [0x8001 + index for index in range(partitions)]
    values = table if by == "pkey" else range(partitions)
    choices = [{by: values[number % partitions]} for number in range(SENDS)]

    def send_all() -> None:
        for choice in choices:
            port.send(address, GET, qp_number=sink, **choice)
            (done,) = port.wait_sends()
            assert not done.status

    with gsi.GsiPort(device, qkey=QKEY, pkey_table=lambda: table) as port:
        assert len(port.pkeys) == partitions
        return cost(send_all)


def main(arguments: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(arguments)
    address = rdmapy.local_addresses()[0]
    with (
        rdmapy.open_device() as device,
        device.create_pd() as pd,
        device.create_cq(8) as cq,
        pd.create_qp(rdmapy.QPType.UD, cq, qkey=QKEY) as sink,  # has no receives, so it drops all
    ):
        bare = bare_post(pd, cq, rdmapy.Path(gid=address), sink.number)
        print(f"A bare post and its completion: {bare:,} instructions")
        print(
            f"{'send by':<12}{'1 partition':>14}{'128':>10}{'ratio':>8}{'less the bare post':>20}"
        )
        for by in ("pkey", "pkey_index"):
            one, many = (gsi_send(device, address, sink.number, count, by) for count in (1, 128))
            own = (many - bare) / (one - bare)
            print(f"{by:<12}{one:>14,}{many:>10,}{many / one:>8.3f}{own:>20.3f}")


if __name__ == "__main__":
    main()
