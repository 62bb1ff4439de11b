"""`rdmapy nvme perf`."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from rdmapy._base.core import core_of
from rdmapy.cli.nvme_options import (
    keep_alive_option,
    nsid_option,
    plain,
    subsystem_option,
    target_options,
)
from rdmapy.cli.output import fail, print_json, reporting_errors
from rdmapy.cli.port_counters import describe_counters, format_counters
from rdmapy.cli.quantities import INTEGER, SECONDS, SIZE, integer_from

if TYPE_CHECKING:
    from rdmapy.nvme import LoadResult

_DEFAULT_SECONDS = 5


@click.command("perf")
@subsystem_option
@target_options
@keep_alive_option
@nsid_option("The namespace.  [default: the first usable one]")
@click.option(
    "--size",
    type=SIZE,
    default="4K",
    help="Bytes in each command.  [default: about 4K, in whole blocks]",
)
@click.option(
    "--depth",
    "-Q",
    "--queue-size",
    "depth",
    type=integer_from(1, 0xFFFF),
    default=32,
    show_default=True,
    metavar="N",
    help="Commands outstanding, up to the controller's limit.",
)
@click.option("--random", is_flag=True, help="Choose places at random, not in order.")
@click.option("--seed", type=INTEGER, default=0, show_default=True, help="For the random choices.")
@click.option("--count", type=INTEGER, metavar="N", help="Stop after this many commands.")
@click.option("--duration", type=SECONDS, help="Stop after this.  [default: 5]")
@click.option(
    "--write-percent",
    type=click.FloatRange(0, 100),
    default=0,
    metavar="PERCENT",
    help="The share of writes. Needs --destroy-data.",
)
@click.option("--destroy-data", is_flag=True, help="Allow writes, anywhere in the namespace.")
@click.option("--verify", is_flag=True, help="Stamp what is written, and check what is read.")
def command(
    as_json: bool,
    nsid: int | None,
    depth: int,
    write_percent: float,
    destroy_data: bool,
    **options: Any,
) -> None:
    """Measure IOPS, bandwidth and latency on one I/O queue.

    It only reads unless given --destroy-data. Progress goes to standard error, and Ctrl-C ends
    the run with the figures so far.

    \b
    Examples:
      rdmapy nvme perf -a 192.0.2.7 -n NQN --random --duration 10
      rdmapy nvme perf -a 192.0.2.7 -n NQN --write-percent 30 --verify --destroy-data
    """
    if write_percent and not destroy_data:
        raise click.UsageError(
            "writes destroy the namespace's data; add --destroy-data to allow it"
        )
    load = {name: options.pop(name) for name in ("size", "random", "seed", "count", "duration")}
    if load["count"] is None and load["duration"] is None:
        load["duration"] = _DEFAULT_SECONDS
    if click.get_current_context().get_parameter_source("size") == ParameterSource.DEFAULT:
        del load["size"]  # the library's own default suits any block size
    verify, timeout = options.pop("verify"), options["timeout"]
    from rdmapy import nvme
    from rdmapy._base.counters import Watch
    from rdmapy.measure.ports import local_port
    from rdmapy.nvme.host.usable import first_usable

    with (
        reporting_errors(as_json=as_json),
        nvme.connect(**options, queue_depth=depth) as controller,
    ):
        if nsid is None:
            namespace = first_usable(controller, timeout)
        else:
            namespace = controller.namespace(nsid, timeout=timeout)
        watch = Watch(local_port(core_of(controller).association.admin.session.mailbox.core))
        with _progress() as progress:
            result = namespace.run_load(
                **load, write_fraction=write_percent / 100, verify=verify, progress=progress,
                check=False, timeout=timeout,
            )  # fmt: skip
        movement = watch.movement()
    figures = {"iops": result.iops, "bytes_per_second": result.bytes_per_second}
    document = {"nsid": namespace.nsid, **plain(result), **figures}
    document["counters"] = describe_counters(movement)
    del document["error"]
    if not as_json:
        _print(result, verify)
        click.echo(format_counters(movement))
    if result.error is not None:
        fail(result.error, as_json=as_json, document=document)
    if as_json:
        print_json(document)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[LoadResult], bool]]:
    """The first Ctrl-C ends the load at its next report. A second one interrupts as usual."""
    stopping, on_terminal = False, sys.stderr.isatty()

    def stop(*_: object) -> None:
        nonlocal stopping
        stopping = True
        signal.signal(signal.SIGINT, previous)

    def report(so_far: LoadResult) -> bool:
        line = f"{so_far.seconds:4.0f} s  {so_far.completed:,} commands  {_rates(so_far)}"
        click.echo(f"\r{line}\x1b[K" if on_terminal else line, err=True, nl=not on_terminal)
        return not stopping

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGINT, stop) if in_main_thread else None
    try:
        yield report
    finally:
        if in_main_thread:
            signal.signal(signal.SIGINT, previous)
        if on_terminal:
            click.echo("\r\x1b[K", err=True, nl=False)


def _rates(result: LoadResult) -> str:
    return f"{result.iops:,.0f} IOPS  {result.bytes_per_second / 1e6:,.1f} MB/s"


def _print(result: LoadResult, verify: bool) -> None:
    click.echo(
        f"{result.reads:,} reads and {result.writes:,} writes of {result.size} bytes "
        f"at depth {result.depth} in {result.seconds:.2f} s"
    )
    click.echo(_rates(result))
    if result.latency is not None:
        times = plain(result.latency).items()
        words = "  ".join(f"{name.replace('_', '.')} {value * 1e6:,.0f}" for name, value in times)
        click.echo(f"latency (us)  {words}")
    if result.failed or result.lost:
        click.echo(f"{result.completed:,} succeeded, {result.failed} failed, {result.lost} lost")
    if verify:
        click.echo(f"{result.verified_blocks:,} blocks verified, {len(result.bad_blocks)} bad")
