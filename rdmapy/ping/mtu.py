"""Telling an MTU mismatch from the other reasons for which a ping fails.

The client alone chooses a connection's packet size, from its own port, and Linux servers go along.
If the server's port or a switch takes less, small messages work and larger ones vanish.
"""

from __future__ import annotations

import dataclasses

from rdmapy._base.reject_reason import RejectReason
from rdmapy.errors import ConnectionRejected, RdmaError
from rdmapy.ping.protocol import MTUS

_FIX = "Give both network interfaces, and the switches between them, the same MTU."
_PROBABLY = "probably an MTU mismatch, unless the server has hung"


class MtuMismatch(RdmaError):
    """The path loses packets of the size that the connection uses."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evidence:
    """What is known when a ping of `size` bytes has failed."""

    size: int
    largest_echoed: int
    path_mtu: int
    server_mtu: int | None
    small_packets_pass: bool  # the peer's adapter answered while the ping was stuck
    server_answers: bool | None = None  # a small ping afterwards, if it takes a second client


def diagnose(peer: str, evidence: Evidence) -> MtuMismatch | None:
    packet = min(evidence.size, evidence.path_mtu)
    if packet <= max(evidence.largest_echoed, MTUS[0]):
        return None  # packets that large have got through, or do on any path
    ours = f"this host sends RDMA packets of up to {evidence.path_mtu} bytes"
    if evidence.server_mtu is not None and evidence.server_mtu < packet:
        return MtuMismatch(
            f"MTU mismatch: {ours}, but the port of {peer} takes {evidence.server_mtu}.\n{_FIX}"
        )
    if not evidence.small_packets_pass or evidence.server_answers is False:
        return None
    carried = evidence.largest_echoed or "small packets"
    loss = f"{ours}, but the path to {peer} carries {carried} and loses {packet}.\n{_FIX}"
    if evidence.server_answers:
        return MtuMismatch(f"MTU mismatch: {loss}")
    if evidence.largest_echoed:
        return MtuMismatch(f"{_PROBABLY}: {loss}")
    return MtuMismatch(
        f"{_PROBABLY}: {peer} answers small packets, but no ping of {evidence.size} bytes, and "
        f"{ours}.\n`rdmapy ping --sweep` finds the size at which they are lost."
    )


def is_mismatch(error: BaseException | None) -> bool:
    """Some servers check the MTU of a request, and reject it."""
    rejected = isinstance(error, ConnectionRejected) and error.reason == RejectReason.INVALID_MTU
    return rejected or isinstance(error, MtuMismatch)


def difference(path_mtu: int | None, server_mtu: int | None) -> str | None:
    """A warning about ports that differ, although every size got through."""
    if path_mtu is None or server_mtu is None or server_mtu == path_mtu:
        return None
    victim = "connections from the server to this host" if server_mtu > path_mtu else "connections"
    return (
        f"MTU mismatch: this connection uses {path_mtu} bytes, but the server's port has "
        f"{server_mtu}. Every size got through, but other {victim} may lose large packets."
    )
