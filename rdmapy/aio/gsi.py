"""`rdmapy.gsi` under asyncio. Records and errors are those of `rdmapy.gsi`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rdmapy import gsi
from rdmapy._base.waiting import deadline_after
from rdmapy.aio.driver import drive
from rdmapy.aio.face import ClosableFace
from rdmapy.errors import RdmaError
from rdmapy.gsi.addresses import Address
from rdmapy.gsi.port import (
    DEFAULT_RECV_DEPTH,
    DEFAULT_RETRIES,
    DEFAULT_SEND_DEPTH,
    DEFAULT_TIMEOUT,
)
from rdmapy.gsi.records import GSI_QKEY, GSI_QP
from rdmapy.mad import Mad
from rdmapy.verbs.device import Device

__all__ = ["GsiPort"]


class GsiPort(ClosableFace[gsi.GsiPort]):
    """`rdmapy.gsi.GsiPort` with `await`. Any number of tasks may use it at once."""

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

    @property
    def partitions(self) -> tuple[gsi.Partition, ...]:
        """The entries of the table that have a queue pair, by rising index."""
        return self._core.partitions

    @property
    def pkeys(self) -> tuple[int, ...]:
        """The P_Keys that have a queue pair, by rising index."""
        return self._core.pkeys

    @property
    def failures(self) -> dict[int, RdmaError]:
        """By index, why a valid entry has no queue pair."""
        return self._core.failures

    @property
    def stats(self) -> gsi.GsiStats:
        """What has been sent, received and discarded."""
        return self._core.stats

    def refresh(self) -> None:
        """Make the queue pairs match the table. This waits for no peer, so it is not awaited."""
        self._core.refresh()

    async def request(
        self,
        to: Address,
        mad: Mad,
        *,
        pkey: int | None = None,
        pkey_index: int | None = None,
        qp_number: int = GSI_QP,
        retries: int = DEFAULT_RETRIES,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> gsi.Message:
        """Send `mad`, and return the response. After a cancellation, that is counted as late."""
        deadline = deadline_after(timeout)
        return await drive(
            self._core._request(to, mad, pkey, pkey_index, qp_number, retries, deadline)
        )

    async def send(
        self,
        to: Address,
        mad: Mad,
        *,
        pkey: int | None = None,
        pkey_index: int | None = None,
        qp_number: int = GSI_QP,
        context: object = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        """Post `mad` once, as it is. Its completion must be read: see `poll_sends`."""
        deadline = deadline_after(timeout)
        await drive(self._core._send(to, mad, pkey, pkey_index, qp_number, context, deadline))

    def poll_sends(self) -> list[gsi.SendCompletion]:
        """The completions of `send`, in the order of posting. Never waits."""
        return self._core.poll_sends()

    async def wait_sends(self, *, timeout: float | None = None) -> list[gsi.SendCompletion]:
        """Like `poll_sends`, but waits until there is one."""
        return await drive(self._core._wait_sends(deadline_after(timeout)))

    async def receive(self, *, timeout: float | None = None) -> gsi.Message:
        """The next message. If this is cancelled, the message stays for the next call."""
        return await drive(self._core._receive(deadline_after(timeout)))

    async def reply(
        self, request: gsi.Message, mad: Mad, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        """Send `mad` back the way that `request` came, with its transaction id."""
        await drive(self._core._reply(request, mad, deadline_after(timeout)))
