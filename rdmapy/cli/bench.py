"""`rdmapy bench`: latency and bandwidth over a range of sizes."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import click

from rdmapy._base import units
from rdmapy._base.counters import Watch
from rdmapy._base.text import class_suffix, format_address
from rdmapy.cli.measuring import (
    DURATION,
    packet_size,
    refuse_together,
    serve_until_stopped,
    until_stopped,
)
from rdmapy.cli.output import fail, json_option, print_json
from rdmapy.cli.port_counters import describe_counters, format_counters
from rdmapy.cli.tos import tos_option
from rdmapy.errors import RdmaError

if TYPE_CHECKING:
    from rdmapy.bench.client import Client

_DEFAULT_SIZES = ("64", "256", "1K", "4K", "16K", "64K", "256K", "1M")
_LARGEST_SIZE = 64 << 20
_HEADING = f"{'bytes':>9}{'min us':>11}{'median us':>11}{'p99 us':>11}{'Gbit/s':>11}{'ops/s':>13}"


def _parse_sizes(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    sizes = set()
    for text in ",".join(texts or _DEFAULT_SIZES).split(","):
        try:
            size = units.size(text)
        except ValueError:
            size = 0
        if not 0 < size <= _LARGEST_SIZE:
            raise click.BadParameter(f"{text!r} is not a size from 1 to 64M, such as 512 or 4K")
        sizes.add(size)
    return sorted(sizes)


@click.command("bench")
@click.argument("host", required=False)
@click.option("--listen", is_flag=True, help="Serve clients until stopped, on HOST or everywhere.")
@click.option(
    "-s", "--size", "sizes", multiple=True, callback=_parse_sizes, metavar="BYTES",
    help="A size to measure, or a list such as 64,4K,1M.  [default: 64 to 1M]",
)  # fmt: skip
@click.option(
    "--operation", type=click.Choice(["write", "read"]), default="write", show_default=True,
    help="The RDMA operation to time.",
)  # fmt: skip
@click.option(
    "-t", "--duration", type=DURATION, default=0.5, show_default=True,
    help="Time for each measurement; a size has two.",
)  # fmt: skip
@click.option(
    "-W", "--timeout", type=DURATION, default=10, show_default=True,
    help="Time to wait for the connection, and for each completion.",
)  # fmt: skip
@click.option("-I", "--source", metavar="SOURCE", help="The address, interface or device to use.")
@click.option(
    "-p", "--port", type=click.IntRange(0, 65535), metavar="PORT",
    help="The server's port.  [default: 7175]",
)  # fmt: skip
@tos_option("-Q")
@json_option
@click.pass_context
def command(
    ctx: click.Context,
    host: str | None,
    listen: bool,
    sizes: list[int],
    operation: str,
    duration: float,
    timeout: float,
    source: str | None,
    port: int | None,
    traffic_class: int | None,
    as_json: bool,
) -> None:
    """Measure latency and bandwidth to HOST, or with no HOST to this host.

    Latency is from post to completion, which is a round trip.

    \b
    Examples:
      rdmapy bench --listen                            on the server
      rdmapy bench 192.0.2.7                           on the client
      rdmapy bench --operation read -s 64K 192.0.2.7   one size
    """
    refuse_together(ctx, {"listen": ("sizes", "operation", "duration", "timeout", "source")})
    from rdmapy.bench.client import Client
    from rdmapy.bench.protocol import PORT
    from rdmapy.bench.server import BenchServer
    from rdmapy.measure.serving import own_address

    if port is None:
        port = PORT if host or listen else 0
    if listen:
        serve_until_stopped(BenchServer, host, port, traffic_class=traffic_class, as_json=as_json)
        return
    results: list[dict[str, Any]] = []
    document: dict[str, Any] = {"host": host, "operation": operation, "results": results}
    document.update(traffic_class=None, counters=None)
    say = (lambda _: None) if as_json else click.echo

    def report_counters(watch: Watch) -> None:
        movement = watch.movement()
        document.update(counters=describe_counters(movement))
        say(format_counters(movement))

    try:
        with until_stopped(), contextlib.ExitStack() as stack:
            if host is None:
                server = stack.enter_context(BenchServer(own_address(source, timeout), port))
                host, port = server.start().address
            client = Client(
                host,
                port,
                largest=sizes[-1],
                source=source,
                traffic_class=traffic_class,
                timeout=timeout,
            )
            stack.enter_context(client)
            document.update(host=host, address=client.peer[0], port=port, source=client.source)
            document.update(device=client.device, path_mtu=client.path_mtu)
            document.update(traffic_class=client.traffic_class)
            packets = packet_size(client.path_mtu) + class_suffix(
                client.traffic_class, traffic_class
            )
            route = f"{format_address(client.peer)} from {client.source} on {client.device}"
            say(f"BENCH {route}: RDMA {operation}, {packets}\n{_HEADING}")
            stack.callback(report_counters, Watch(client.local_port))
            for size in sizes:
                results.append(_measure(client, operation, size, duration))
                say(_row(results[-1]))
        if not results:
            raise RdmaError("stopped before the first result")
    except BrokenPipeError:
        raise  # click ends quietly when the reader has gone
    except (RdmaError, ValueError, OSError) as error:
        fail(error, as_json=as_json, document=document)
    if as_json:
        print_json(document)


def _measure(client: Client, operation: str, size: int, seconds: float) -> dict[str, Any]:
    client.verify(size)
    latency = client.latency(operation, size, seconds)
    throughput = client.throughput(operation, size, seconds)
    rate = throughput.operations / throughput.seconds
    return {
        "size": size,
        "latency_us": latency.microseconds,
        "bytes_per_second": round(rate * size, 1),
        "operations_per_second": round(rate, 3),
    }


def _row(result: dict[str, Any]) -> str:
    times = "".join(f"{result['latency_us'][name]:11.1f}" for name in ("min", "median", "p99"))
    gigabits = result["bytes_per_second"] * 8 / 1e9
    return f"{result['size']:9}{times}{gigabits:11.3f}{result['operations_per_second']:13,.0f}"
