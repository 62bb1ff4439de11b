"""Describes an iWARP attempt with the keys that the connection manager's exchanges have."""

from __future__ import annotations

from rdmapy.mad.exchange import Outcome
from rdmapy.mad.frames import format_host
from rdmapy.mad.messages import MessageKind
from rdmapy.mad.mpa import Attempt, Message
from rdmapy.mad.report import Description, FindNvmeStatus, numbered, plain


def describe_attempt(
    attempt: Attempt, *, verbose: bool, find_nvme_status: FindNvmeStatus
) -> Description:
    """One element of the `connections` that `rdmapy decode --json` prints."""
    request, reply = attempt.request, attempt.reply
    first = request or reply
    assert first is not None
    (client, client_port), (server, port) = attempt.client, attempt.server
    described: Description = {
        "kind": "connection",
        "frame": first.frame,
        "time": first.time,
        "client": format_host(client),
        "client_port": client_port,
        "server": format_host(server),
        "port": port,
        "service_id": None,
        "traffic_class": request.traffic_class if request else None,
        "mpa_revision": (reply or first).header.revision,
        "requests": request.transmissions if request else 0,
        "outcome": (Outcome.ESTABLISHED if reply else Outcome.UNANSWERED).value,
        "closed_by": attempt.closed_by,
        "ignored_rejects": 0,
    }
    if reply and reply.header.rejected:
        status = find_nvme_status(
            port, request.private_data if request else b"", reply.private_data
        )
        described.update(outcome=Outcome.REJECTED.value, closed_by=None)
        described["reject"] = {
            "sender": "server",
            **numbered("reason", None),
            "message_rejected": int(MessageKind.REQ),
            "message_rejected_name": MessageKind.REQ.name,
            "info": {},
            "private_data": plain("private_data", reply.private_data),
            **numbered("nvme_status", status),
        }
    if verbose:
        both = (("MPA_REQ", "client", request), ("MPA_REP", "server", reply))
        described["messages"] = [_describe_message(k, s, each) for k, s, each in both if each]
    return described


def _describe_message(kind: str, sender: str, message: Message) -> Description:
    depths = message.depths
    return {
        "type": kind,
        "sender": sender,
        "frame": message.frame,
        "time": message.time,
        "transmissions": message.transmissions,
        "ignored": False,
        "transaction_id": None,
        "fields": {
            **plain("", message.header),
            **(plain("", depths) if depths else {}),
            "private_data": plain("private_data", message.private_data),
        },
    }
