"""The error for each event that reports a failure."""

from __future__ import annotations

import errno
import os

from rdmapy._base.host import errno_error
from rdmapy._base.reject_reason import RejectReason as Reason
from rdmapy._base.text import format_address, format_private_data
from rdmapy.cm.addresses import resolve_error
from rdmapy.cm.events import CMEventType
from rdmapy.errors import (
    ConnectionRejected,
    Disconnected,
    RdmaError,
    RouteError,
    Unreachable,
    VerbsError,
)
from rdmapy.verbs.fabric import ROCE, Fabric

_SHORT_OF_RESOURCES = "The peer is short of resources. Try again later."
_PATH = (
    "The peer cannot use the path that was proposed. `rdmapy decode` on a capture shows its own."
)
_REDIRECT = "The peer wants another port to be used. `rdmapy decode` on a capture shows which."
_ADVICE = {
    Reason.NO_QP: _SHORT_OF_RESOURCES,
    Reason.NO_EEC: _SHORT_OF_RESOURCES,
    Reason.NO_RESOURCES: _SHORT_OF_RESOURCES,
    Reason.TIMEOUT: "The peer gave up waiting for an answer.",
    Reason.INVALID_SERVICE_ID: "The host is reachable over RDMA, but nothing listens on that port.",
    Reason.INVALID_TRANSPORT_TYPE: "The peer expects another type of queue pair.",
    Reason.STALE_CONNECTION: "The peer remembered an old connection and is dropping it. Try again.",
    Reason.INVALID_GID: (
        "The peer does not know the address that was called. Check its GIDs, and that both ends "
        "use the same RoCE version and VLAN."
    ),
    **dict.fromkeys(map(Reason, (*range(13, 24), 32, 33)), _PATH),
    Reason.PORT_AND_CM_REDIRECT: _REDIRECT,
    Reason.PORT_REDIRECT: _REDIRECT,
    Reason.INVALID_MTU: "The peer's MTU is smaller. Give both network interfaces the same one.",
    Reason.INSUFFICIENT_RESPONDER_RESOURCES: "Offer the peer a larger read depth.",
    Reason.INVALID_RNR_RETRY: "The peer does not accept the RNR retry count that was asked for.",
    Reason.DUPLICATE_LOCAL_COMM_ID: "The peer still knows this connection's id. Try again.",
    Reason.VENDOR_OPTION_NOT_SUPPORTED: (
        "The peer refused the vendor options (ECE) of the request. Check that its drivers match."
    ),
}
_UNUSUAL = "See the peer's log, and `rdmapy decode` on a capture."
_RETRYABLE = {
    Reason.NO_QP, Reason.NO_EEC, Reason.NO_RESOURCES, Reason.TIMEOUT, Reason.INVALID_SERVICE_ID,
    Reason.STALE_CONNECTION, Reason.DUPLICATE_LOCAL_COMM_ID,
}  # fmt: skip
# A look-up has statuses of its own. These reasons mean the same.
_LOOKUP_REASONS = {
    1: Reason.INVALID_SERVICE_ID,
    2: Reason.CONSUMER_DEFINED,
    3: Reason.NO_QP,
    4: Reason.PORT_AND_CM_REDIRECT,
    5: Reason.INVALID_CLASS_VERSION,
}


def event_error(
    kind: CMEventType,
    status: int,
    data: bytes,
    peer: tuple[str, int],
    *,
    datagram: bool = False,
    fabric: Fabric = ROCE,
) -> RdmaError | None:
    name, code = format_address(peer), abs(status)
    match kind:
        case CMEventType.REJECTED if status < 0:
            return _iwarp_rejection(status, data, peer)
        case CMEventType.REJECTED:
            return _rejection(Reason(status), status, data, peer, "connection")
        case CMEventType.UNREACHABLE if datagram and status > 0:
            reason = _LOOKUP_REASONS.get(status, Reason.UNSUPPORTED)
            return _rejection(reason, status, data, peer, "look-up")
        case CMEventType.UNREACHABLE:
            return Unreachable(
                f"{name} did not answer: {os.strerror(code)}.\n{explain_silence(fabric)}",
                status=status,
                peer=peer,
            )
        case CMEventType.CONNECT_ERROR:
            why = "set-up failed" if status == -1 else os.strerror(code)
            return Unreachable(f"cannot connect to {name}: {why}", status=status, peer=peer)
        case CMEventType.ADDRESS_ERROR:  # -1 is librdmacm's own failure, not EPERM
            return resolve_error(errno.ENODEV if status == -1 else code, peer)
        case CMEventType.ROUTE_ERROR:
            return route_error(code, peer, fabric)
        case CMEventType.MULTICAST_ERROR:
            return errno_error(VerbsError, code, "join or stay in the multicast group")
        case CMEventType.DEVICE_REMOVAL:
            return Disconnected("the RDMA device was removed")
    return None


def explain_silence(fabric: Fabric) -> str:
    return (
        f"The host may be down or have no RDMA on that address, {fabric.obstacle}, its listener "
        "may not be answering requests, or its MAC address may have changed since this host learnt "
        "it (`ip neighbour`)."
    )


def gave_up(client: tuple[str, int]) -> ConnectionRejected:
    """For a request that was withdrawn, which a client does with reason 4."""
    return _rejection(Reason.TIMEOUT, Reason.TIMEOUT.value, b"", client, "connection")


def route_error(code: int, peer: tuple[str, int], fabric: Fabric) -> RouteError:
    action = f"find a path to {format_address(peer)}"
    return errno_error(RouteError, code, action, fabric.path_advice)


def _refused_by_program(data: bytes) -> str:
    if said := format_private_data(data):
        return f"The program there refused it, saying {said}."
    return "The program there refused or dropped it, or listens only on another address."


def _rejection(
    reason: Reason, status: int, data: bytes, peer: tuple[str, int], what: str
) -> ConnectionRejected:
    by_program = reason == Reason.CONSUMER_DEFINED
    advice = _refused_by_program(data) if by_program else _ADVICE.get(reason, _UNUSUAL)
    number = f"reason {reason}" if what == "connection" else f"status {status}"
    return ConnectionRejected(
        f"{format_address(peer)} rejected the {what}: {number} ({reason.text}).\n{advice}",
        reason=reason,
        status=status,
        private_data=data,
        peer=peer,
        retryable=reason in _RETRYABLE,
    )


def _iwarp_rejection(status: int, data: bytes, peer: tuple[str, int]) -> ConnectionRejected:
    # A closed TCP port and a refusal without data look the same.
    by_program = bool(data)  # Soft-iWARP reports a reject as a reset
    advice = (
        _refused_by_program(data)
        if by_program
        else "Nothing listens on that port, or what listens there refused without saying why."
    )
    return ConnectionRejected(
        f"{format_address(peer)} rejected the connection: {os.strerror(-status)}.\n{advice}",
        reason=None,
        status=status,
        private_data=data,
        peer=peer,
        retryable=not by_program,
    )
