"""`rdmapy decode`: why the connections in a packet capture failed."""

from __future__ import annotations

import contextlib
import heapq
import io
import itertools
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, cast

import click

from rdmapy._base.text import escape
from rdmapy.cli.output import fail, json_option, print_json
from rdmapy.errors import FormatError

if TYPE_CHECKING:
    from rdmapy.mad.capture import Capture
    from rdmapy.nvme.wire.cm import CMStatus

_PROGRESS_INTERVAL = 0.1
_LINES_PER_WRITE = 256


@click.command("decode")
@click.argument("file", type=click.Path(allow_dash=True, readable=False))
@click.option("-v", "--verbose", is_flag=True, help="List the messages of each attempt.")
@json_option
def command(file: str, verbose: bool, as_json: bool) -> None:
    """Explain the connection attempts in a packet capture.

    FILE is a pcap or pcapng file of RoCE, InfiniBand or iWARP traffic, gzipped or not, or - for
    standard input. Each attempt gets a line: who called which port, and what came of it.

    \b
    Example:
      tcpdump -i eth0 -w roce.pcap udp port 4791
      rdmapy decode roce.pcap
    """
    from rdmapy.mad.capture import Capture
    from rdmapy.mad.mpa_report import describe_attempt
    from rdmapy.mad.report import describe, format_lines

    capture = Capture()
    error = _read(capture, file)
    exchanges, attempts = capture.tracker.exchanges, capture.iwarp.attempts
    connections = heapq.merge(
        (describe(e, verbose=verbose, find_nvme_status=_nvme_status) for e in exchanges),
        (describe_attempt(a, verbose=verbose, find_nvme_status=_nvme_status) for a in attempts),
        key=lambda described: described["frame"],
    )
    document: dict[str, object] = {}
    if as_json:
        document = {
            "connections": connections,
            "packets": capture.packets,
            "warnings": capture.warnings,
        }
    elif exchanges or attempts:
        lines = itertools.chain.from_iterable(map(format_lines, connections))
        while batch := list(itertools.islice(lines, _LINES_PER_WRITE)):
            click.echo("\n".join(batch))
    elif error is None:
        click.echo(_explain_absence(capture))
    for warning in capture.warnings:
        click.echo(f"rdmapy: warning: {warning}", err=True)
    if error is not None:
        fail(error, as_json=as_json, document=document)
    if as_json:
        print_json(document)


def _nvme_status(port: int | None, request: bytes, reject: bytes) -> CMStatus | None:
    """Private data has no type, so it counts as NVMe's only where the request looks like NVMe."""
    from rdmapy.nvme.wire import cm

    status = cm.reject_status(reject)
    if status is None or port == cm.DEFAULT_PORT:
        return status
    # On any other port, both records must be sensible and hold nothing besides their fields.
    asked = cm.CMRequest.unpack(request.ljust(cm.CMRequest.SIZE, b"\0"))
    looks_like_nvme = (
        asked.record_format < 0x100
        and (asked.host_rq_size > 0 and asked.host_sq_size > 0)
        and asked.pack().rstrip(b"\0") == request.rstrip(b"\0")
        and status in list(cm.CMStatus)
        and not any(reject[cm.CMReject.SIZE :])
    )
    return status if looks_like_nvme else None


def _explain_absence(capture: Capture) -> str:
    found = f"No connection attempts in {capture.packets} packets."
    if capture.rdma_packets:
        return (
            f"{found} {capture.rdma_packets} are RDMA: their connections were made before the "
            "capture began, or without the connection manager."
        )
    return (
        f"{found} None is RoCE or InfiniBand, or sets up iWARP. An RDMA adapter hides its traffic "
        "from the network interface, so capture on the RDMA device or on a switch."
    )


def _read(capture: Capture, file: str) -> Exception | None:
    """Fill `capture`. An error is returned, since what came before it is still worth showing."""
    name = "standard input" if file == "-" else escape(click.format_filename(file))
    try:
        with _open(file) as stream, _progress(stream) as show:
            capture.read(stream, show)
    except KeyboardInterrupt:  # the usual end of `tcpdump -w - | rdmapy decode -`
        capture.warnings.append(f"interrupted after {capture.packets} packets")
    except FormatError as error:
        return FormatError(f"cannot decode {name}: {error}")
    except OSError as error:
        return OSError(f"cannot read {name}: {error.strerror or error}")
    return None


def _open(file: str) -> contextlib.AbstractContextManager[io.BufferedIOBase]:
    if file != "-":
        return open(file, "rb")
    if sys.stdin is None or sys.stdin.isatty():
        raise OSError("nothing is piped into it")
    return contextlib.nullcontext(cast(io.BufferedIOBase, sys.stdin.buffer))


@contextlib.contextmanager
def _progress(stream: io.BufferedIOBase) -> Iterator[Callable[[int], None]]:
    """A function that shows how many bytes have been read, if there is a terminal to show it on."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    status = os.fstat(stream.fileno())
    total = status.st_size if stat.S_ISREG(status.st_mode) else 0
    due, line = 0.0, ""

    def show(done: int) -> None:
        nonlocal due, line
        if time.monotonic() >= due:
            due = time.monotonic() + _PROGRESS_INTERVAL
            line = f"Reading: {done / 1e6:.0f} MB"
            if total:
                line += f" of {total / 1e6:.0f} MB ({min(done / total, 1):.0%})"
            click.echo(f"\r{line}", nl=False, err=True)

    try:
        yield show
    finally:
        click.echo(f"\r{' ' * len(line)}\r", nl=False, err=True)
