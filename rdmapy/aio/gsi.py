"""`rdmapy.gsi` under asyncio. Records and errors are those of `rdmapy.gsi`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rdmapy import gsi
from rdmapy.aio.face import ClosableFace, awaited, called, shared
from rdmapy.gsi.port import DEFAULT_RECV_DEPTH, DEFAULT_SEND_DEPTH
from rdmapy.gsi.records import GSI_QKEY
from rdmapy.verbs.device import Device

__all__ = ["GsiPort"]


class GsiPort(ClosableFace[gsi.GsiPort]):
    """`rdmapy.gsi.GsiPort` with `await`. Any number of tasks may use it at once.

    Cancelling `receive` loses no message. The response to a cancelled `request` counts as late.
    """

    def __init__(
        self,
        device: Device,
        port: int | None = None,
        *,
        qkey: int = GSI_QKEY,
        pkey_table: Callable[[], Sequence[int]] | None = None,
        send_depth: int = DEFAULT_SEND_DEPTH,
        recv_depth: int = DEFAULT_RECV_DEPTH,
    ) -> None:
        super().__init__(
            gsi.GsiPort(
                device,
                port,
                qkey=qkey,
                pkey_table=pkey_table,
                send_depth=send_depth,
                recv_depth=recv_depth,
            )
        )

    partitions = shared(gsi.GsiPort.partitions)
    pkeys = shared(gsi.GsiPort.pkeys)
    failures = shared(gsi.GsiPort.failures)
    stats = shared(gsi.GsiPort.stats)

    refresh = called(gsi.GsiPort.refresh)
    poll_sends = called(gsi.GsiPort.poll_sends)

    request = awaited(gsi.GsiPort.request)
    send = awaited(gsi.GsiPort.send)
    wait_sends = awaited(gsi.GsiPort.wait_sends)
    receive = awaited(gsi.GsiPort.receive)
    reply = awaited(gsi.GsiPort.reply)
