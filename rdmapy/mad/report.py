"""Describes an exchange as JSON values, and words such a description for an operator."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable, Iterator
from ipaddress import IPv6Address
from typing import Any

from rdmapy._base.core import core_of
from rdmapy._base.enums import OpenIntEnum
from rdmapy._base.records import Record
from rdmapy._base.reject_reason import RejectReason
from rdmapy._base.text import format_address, format_private_data, format_traffic_class
from rdmapy.mad.exchange import Exchange, Outcome, Sighting
from rdmapy.mad.frames import format_host
from rdmapy.mad.messages import (
    MESSAGE_TYPES,
    Addressed,
    MessageKind,
    Req,
    SidrRep,
    SidrReq,
    SidrStatus,
)
from rdmapy.mad.reject import Rej
from rdmapy.mad.reject_info import present_fields

Description = dict[str, Any]
# From the port, and the private data of the request and of its reject.
FindNvmeStatus = Callable[[int | None, bytes, bytes], OpenIntEnum | None]

_MESSAGE_NAMES = {
    0x10: "REQ", 0x11: "MRA", 0x12: "REJ", 0x13: "REP", 0x14: "RTU", 0x15: "DREQ", 0x16: "DREP",
    0x17: "SIDR_REQ", 0x18: "SIDR_REP", 0x19: "LAP", 0x1A: "APR",
}  # fmt: skip

_NO_LISTENER = "nothing listens on that port"
_HINTS: dict[int, str] = {
    RejectReason.NO_QP: "the peer is out of queue pairs",
    RejectReason.NO_RESOURCES: "the peer may accept later",
    RejectReason.TIMEOUT: "it stopped waiting for an answer",
    RejectReason.INVALID_SERVICE_ID: _NO_LISTENER,
    RejectReason.INVALID_TRANSPORT_TYPE: "the two sides use different queue pair types",
    RejectReason.STALE_CONNECTION: "it still has a connection to that queue pair number",
    RejectReason.INVALID_GID: "check the GID and RoCE version on both sides",
    RejectReason.INVALID_MTU: "make the MTUs of both sides agree",
    RejectReason.INSUFFICIENT_RESPONDER_RESOURCES: "ask for a smaller read depth",
    RejectReason.VENDOR_OPTION_NOT_SUPPORTED: "the two sides' ECE options do not agree",
}
_OUTCOME_WORDS = {
    Outcome.UNANSWERED: "unanswered: no answer is in the capture",
    Outcome.PENDING: "pending: the server acknowledged the request, but gave no answer",
    Outcome.UNCONFIRMED: "unconfirmed: the server accepted, but the client did not confirm",
}
_LISTED_FIELDS = frozenset({
    "local_comm_id", "remote_comm_id", "request_id", "local_ca_guid", "local_qpn", "remote_qpn",
    "qpn", "qkey", "pkey", "starting_psn", "path_mtu_code", "responder_resources",
    "initiator_depth", "retry_count", "rnr_retry_count", "message_acknowledged", "service_timeout",
    "message_rejected", "reason", "status", "revision", "crc", "markers", "rejected",
})  # fmt: skip
_SHOWN_IN_HEX = re.compile("_id$|qpn$|key$|psn$|^flow_label$")


def describe(
    exchange: Exchange,
    *,
    verbose: bool,
    find_nvme_status: FindNvmeStatus,
) -> Description:
    """One element of the `connections` that `rdmapy decode --json` prints."""
    history, request = core_of(exchange), exchange.request
    header = request.ip_header if request else None
    first = history.request or history.sightings[0]
    described: Description = {
        "kind": "lookup" if history.is_lookup else "connection",
        "frame": first.frame,
        "time": first.time,
        "client": format_host(header.source.packed) if header else exchange.client,
        "client_port": header.source_port if header else None,
        "server": format_host(header.destination.packed) if header else exchange.server,
        "port": request.port if request else None,
        "service_id": plain("service_id", request.service_id) if request else None,
        "traffic_class": request.primary_path.traffic_class if isinstance(request, Req) else None,
        "mpa_revision": None,
        "requests": first.transmissions if request else 0,
        "outcome": exchange.outcome.value,
        "closed_by": _sender(history.disconnect) if history.disconnect else None,
        "ignored_rejects": sum(
            each.ignored and each.mad.attribute_id == Rej.ATTRIBUTE_ID for each in history.sightings
        ),
    }
    if reject := exchange.reject:
        status, by_a_program = None, reject.reason == RejectReason.CONSUMER_DEFINED
        if isinstance(request, Req) and by_a_program and not exchange.rejected_by_client:
            status = find_nvme_status(request.port, request.consumer_data, reject.private_data)
        described["reject"] = {
            "sender": "client" if exchange.rejected_by_client else "server",
            **numbered("reason", reject.reason),
            "message_rejected": int(reject.message_rejected),
            "message_rejected_name": reject.message_rejected.name,
            "info": {name: plain(name, v) for name, v in present_fields(reject.info).items()},
            "private_data": plain("private_data", reject.private_data),
            **numbered("nvme_status", status),
        }
    if history.is_lookup and isinstance(answer := exchange.reply, SidrRep):
        described["lookup"] = {
            **numbered("status", answer.status),
            "qpn": answer.qpn,
            "qkey": answer.qkey,
            "private_data": plain("private_data", answer.private_data),
        }
    if verbose:
        described["messages"] = [_describe_message(each) for each in history.sightings]
    return described


def _describe_message(sighting: Sighting) -> Description:
    mad = sighting.mad
    message = MESSAGE_TYPES.get(mad.attribute_id, Addressed).unpack(mad.data)
    fields = plain("", message)
    if isinstance(message, Req | SidrReq):
        fields["consumer_data"] = plain("consumer_data", message.consumer_data)
    return {
        "type": _MESSAGE_NAMES[mad.attribute_id],
        "sender": _sender(sighting),
        "frame": sighting.frame,
        "time": sighting.time,
        "transmissions": sighting.transmissions,
        "ignored": sighting.ignored,
        "transaction_id": plain("transaction_id", mad.transaction_id),
        "fields": fields,
    }


def _sender(sighting: Sighting) -> str:
    return "client" if sighting.from_client else "server"


def numbered(key: str, value: OpenIntEnum | None) -> Description:
    if value is None:
        return {key: None, f"{key}_name": None}
    return {key: int(value), f"{key}_name": value.text}


def plain(name: str, value: Any) -> Any:
    """`value` for JSON. 64-bit numbers become text, since many JSON readers would round them."""
    if isinstance(value, Record):
        return {name: plain(name, field) for name, field in vars(value).items()}
    if isinstance(value, IPv6Address):
        mapped = value.ipv4_mapped
        return f"::ffff:{mapped}" if mapped else str(value)
    if isinstance(value, bytes):
        return (value if name == "data" else value.rstrip(b"\0")).hex()
    if name.endswith("guid"):
        return value.to_bytes(8, "big").hex(":", 2)
    if name in ("service_id", "transaction_id"):
        return f"{value:#018x}"
    return value if isinstance(value, bool) else int(value)


def format_lines(described: Description) -> Iterator[str]:
    """The line for an exchange, then one for each message if they were described."""
    client, server = described["client"], described["server"]
    if described["client_port"] is not None:
        client = format_address((client, described["client_port"]))
    if described["port"] is None:
        server += f" service {described['service_id']}" if described["service_id"] else ""
    elif server.startswith("LID"):
        server += f" port {described['port']}"
    else:
        server = format_address((server, described["port"]))
    parts = list(_outcome_parts(described))
    if described["requests"] == 0:
        parts.append("the request is not in the capture")
    elif described["requests"] > 1:
        parts.append(f"request sent {described['requests']} times")
    if described["ignored_rejects"]:
        parts.append(f"rejects that their receiver would ignore: {described['ignored_rejects']}")
    if described["traffic_class"]:
        parts.append(format_traffic_class(described["traffic_class"]))
    kind = "datagram look-up " if described["kind"] == "lookup" else ""
    kind += "" if described["mpa_revision"] is None else "iWARP "
    yield f"{_clock(described['time'])} {client} -> {server} {kind}{'; '.join(parts)}"
    yield from map(_format_message, described.get("messages", ()))


def _outcome_parts(described: Description) -> Iterator[str]:
    outcome = Outcome(described["outcome"])
    if reject := described.get("reject"):
        yield from _reject_parts(reject)
    elif lookup := described.get("lookup"):
        if outcome is Outcome.RESOLVED:
            yield f"resolved: QP {lookup['qpn']:#x}, Q_Key {lookup['qkey']:#x}"
        else:
            yield f"unreachable: status {lookup['status']} ({lookup['status_name']})"
        if lookup["status"] == SidrStatus.UNSUPPORTED_SERVICE_ID:
            yield _NO_LISTENER
        if lookup["private_data"]:
            yield _format_data(lookup["private_data"])
    else:
        yield _OUTCOME_WORDS.get(outcome, outcome.value)
    if described["closed_by"]:
        yield f"closed by the {described['closed_by']}"


def _reject_parts(reject: Description) -> Iterator[str]:
    reason, kind = reject["reason"], reject["message_rejected"]
    what = "reply " if kind == MessageKind.REP else ""
    gave_up = "" if kind in (MessageKind.REQ, MessageKind.REP) else ", which gave up"
    why = "" if reason is None else f": reason {reason} ({reject['reason_name']})"
    yield f"{what}rejected by the {reject['sender']}{gave_up}{why}"
    if reject["info"]:
        yield "info " + _format_fields(reject["info"])
    if reject["nvme_status"] is not None:
        yield f"NVMe status {reject['nvme_status']} ({reject['nvme_status_name']})"
    elif reject["private_data"]:
        yield _format_data(reject["private_data"])
    if reason in _HINTS:
        yield _HINTS[reason]


def _format_message(message: Description) -> str:
    fields = message["fields"]
    parts = [_format_fields({name: v for name, v in fields.items() if name in _LISTED_FIELDS})]
    if data := fields.get("consumer_data", fields.get("private_data")):
        parts.append(_format_data(data))
    if message["transmissions"] > 1:
        parts.append(f"sent {message['transmissions']} times")
    if message["ignored"]:
        parts.append("ignored by its receiver")
    return f"    frame {message['frame']:<5} {message['sender']} {message['type']:<4} " + "; ".join(
        parts
    )


def _format_fields(fields: Description) -> str:
    return " ".join(
        f"{name}={value:#x}" if _SHOWN_IN_HEX.search(name) else f"{name}={value}"
        for name, value in fields.items()
    )


def _format_data(in_hex: str) -> str:
    return f"data {format_private_data(bytes.fromhex(in_hex))}"


def _clock(time: float | None) -> str:
    """The local time of day, as tcpdump shows it."""
    if time is not None:
        try:
            return datetime.datetime.fromtimestamp(time).time().isoformat("milliseconds")
        except (OverflowError, ValueError, OSError):
            pass
    return "--:--:--.---"
