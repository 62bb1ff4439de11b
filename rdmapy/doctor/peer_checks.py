"""Checks of the way to another host. Its kernel answers them all, and no program there notices."""

from __future__ import annotations

import errno
from collections.abc import Iterator

from rdmapy import gsi, mad
from rdmapy._base.core import core_of
from rdmapy._base.reject_reason import RejectReason
from rdmapy._base.waiting import deadline_after, run
from rdmapy.cm.connector import connect
from rdmapy.cm.mailbox import resolve_host
from rdmapy.doctor.findings import Finding, Level, warning_if
from rdmapy.errors import ConnectionRejected, RdmaError, RouteError, TimedOut, Unreachable
from rdmapy.verbs.device import open_device
from rdmapy.verbs.path import Path

# Nothing can listen here, so the request never uses up a server that takes a single client.
_UNSERVED_PORT = 0
_UNSERVED_CLASS = 0x0F
_GET = 0x01


def check_peer(host: str, source: str | None, timeout: float) -> Iterator[Finding]:
    try:
        mailbox = run(resolve_host(host, _UNSERVED_PORT, source, deadline_after(timeout)))
    except RdmaError as error:
        check = "route" if isinstance(error, RouteError) else "resolve"
        advice = "Check the name or the address, and that ping(8) reaches it."
        yield Finding.of(check, Level.FAILED, error, advice=advice)
        return
    try:
        cm_id = mailbox.id
        (peer, _), (local, _) = cm_id.peer or (host, 0), cm_id.address or ("", 0)
        device = core_of(cm_id).device_name
        path = cm_id.path if core_of(cm_id).fabric.has_paths else None
    finally:
        mailbox.close()
    name = peer if peer == host else f"{host} ({peer})"
    yield Finding("resolve", Level.OK, f"{name} is reached from {local} on {device}")
    yield Finding("route", Level.OK, f"the path leads to {path or peer}")
    answer = _check_cm(peer, source, timeout)
    yield answer
    if path is None:
        yield Finding("peer-gsi", Level.SKIPPED, "iWARP has no GSI")
    else:
        yield _check_gsi(peer, device, path, timeout, cm_answers=answer.level is Level.OK)


def _check_cm(peer: str, source: str | None, timeout: float) -> Finding:
    subject = f"the connection manager of {peer}"
    try:
        connect(peer, _UNSERVED_PORT, source=source, timeout=timeout).close()
    except ConnectionRejected as error:
        if error.reason not in (RejectReason.INVALID_SERVICE_ID, None):
            return Finding.of("peer-cm", Level.FAILED, error)
    except (TimedOut, Unreachable):
        fix = "Run `rdmapy doctor` there, and check that no firewall drops UDP port 4791."
        return Finding("peer-cm", Level.FAILED, f"{subject} does not answer", fix)
    except RdmaError as error:
        return Finding.of("peer-cm", Level.FAILED, error)
    return Finding("peer-cm", Level.OK, f"{subject} answers")


def _check_gsi(peer: str, name: str, path: Path, timeout: float, *, cm_answers: bool) -> Finding:
    get = mad.Mad(mgmt_class=_UNSERVED_CLASS, class_version=1, method=_GET, attribute_id=0x10)
    try:
        with open_device(name) as device, gsi.GsiPort(device, port=path.port) as manager:
            manager.request(path, get, timeout=timeout)  # any status is an answer
    except TimedOut:
        return Finding(
            "peer-gsi",
            warning_if(cm_answers),
            f"the GSI of {peer} does not answer",
            "Connections work without that. Only `rdmapy.gsi` needs it."
            if cm_answers
            else "Nothing there takes RDMA packets from this host. Run `rdmapy doctor` there.",
        )
    except RdmaError as error:
        if getattr(error, "errno", None) != errno.EPERM:
            return Finding.of("peer-gsi", warning_if(cm_answers), error)
        fix = "Run this as root to include it."
        return Finding("peer-gsi", Level.SKIPPED, "asking a GSI needs CAP_NET_RAW", fix)
    return Finding("peer-gsi", Level.OK, f"the GSI of {peer} answers")
