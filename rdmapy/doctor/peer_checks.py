"""Checks of the way to another host. Its kernel answers them all, and no program there notices."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator

from rdmapy import gsi, mad
from rdmapy._base.reject_reason import RejectReason
from rdmapy._base.text import class_suffix
from rdmapy._base.waiting import deadline_after, run
from rdmapy.cm.connector import connect
from rdmapy.cm.mailbox import resolve_host
from rdmapy.cm.path_options import PathOptions
from rdmapy.doctor.findings import Finding, Level, warning_if
from rdmapy.doctor.path_checks import check_loss, check_mtu
from rdmapy.doctor.probes import Echoes, tcp_answers
from rdmapy.doctor.way import Way
from rdmapy.errors import ConnectionRejected, RdmaError, RouteError, TimedOut, Unreachable
from rdmapy.verbs.device import open_device

# Nothing can listen here, so the request never uses up a server that takes a single client.
_UNSERVED_PORT = 0
_UNSERVED_CLASS = 0x0F
_GET = 0x01


def check_peer(
    host: str, source: str | None, options: PathOptions, timeout: float
) -> Iterator[Finding]:
    try:
        deadline = deadline_after(timeout)
        mailbox = run(resolve_host(host, _UNSERVED_PORT, source, deadline, options=options))
    except RdmaError as error:
        check = "route" if isinstance(error, RouteError) else "resolve"
        advice = "Check the name or the address, and that ping(8) reaches it."
        yield Finding.of(check, Level.FAILED, error, advice=advice)
        return
    with contextlib.closing(mailbox):
        way = Way.of(mailbox)
    peer = way.peer.host
    name = peer if peer == host else f"{host} ({peer})"
    yield Finding("resolve", Level.OK, f"{name} is reached from {way.local.host} on {way.device}")
    marking = class_suffix(way.traffic_class if way.path else None, options.traffic_class)
    yield Finding("route", Level.OK, f"the path leads to {way.path or peer}{marking}")
    cm = _check_cm(way, source, timeout) if way.fabric.has_paths else _check_tcp(way, timeout)
    yield cm
    datagram = _check_gsi(way, timeout, cm_answers=cm.level is Level.OK)
    yield datagram
    if cm.level is not Level.FAILED or datagram.level is Level.OK:
        yield check_loss(way, timeout)
        yield check_mtu(way, timeout)


def _check_cm(way: Way, source: str | None, timeout: float) -> Finding:
    peer = way.peer.host
    subject = f"the connection manager of {peer}"
    fix = f"Run `rdmapy doctor` there. If it passes, {way.fabric.obstacle}."
    try:
        connect(
            peer, _UNSERVED_PORT, source=source, traffic_class=way.traffic_class, timeout=timeout
        ).close()
    except ConnectionRejected as error:
        if error.reason != RejectReason.INVALID_SERVICE_ID:
            return Finding.of("peer-cm", Level.FAILED, error)
    except (TimedOut, Unreachable):
        return Finding("peer-cm", Level.FAILED, f"{subject} does not answer", fix)
    except RdmaError as error:
        return Finding.of("peer-cm", Level.FAILED, error)
    return Finding("peer-cm", Level.OK, f"{subject} answers")


def _check_tcp(way: Way, timeout: float) -> Finding:
    """iWARP's request is a TCP connection, which a host with no RDMA would refuse just the same."""
    peer = way.peer.host
    if tcp_answers(way, timeout):
        return Finding("peer-cm", Level.OK, f"{peer} answers TCP; only a ping shows its iWARP")
    fix = f"Run `rdmapy ping --listen` there and ping it, since {way.fabric.obstacle}."
    level = warning_if(_echoes(way, timeout))  # a firewall may leave only a server's port open
    return Finding("peer-cm", level, f"{peer} does not answer on TCP port 0", fix)


def _echoes(way: Way, timeout: float) -> bool:
    with contextlib.suppress(PermissionError), contextlib.closing(Echoes(way)) as echoes:
        return echoes.answered(echoes.send(), deadline_after(timeout))
    return False


def _check_gsi(way: Way, timeout: float, *, cm_answers: bool) -> Finding:
    peer, path = way.peer.host, way.path
    if path is None:
        return Finding("peer-gsi", Level.SKIPPED, f"{way.fabric.name} has no GSI")
    get = mad.Mad(mgmt_class=_UNSERVED_CLASS, class_version=1, method=_GET, attribute_id=0x10)
    try:
        with open_device(way.device) as device, gsi.GsiPort(device, port=path.port) as manager:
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
