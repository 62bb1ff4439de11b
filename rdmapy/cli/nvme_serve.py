"""`rdmapy nvme serve`: run the test target alone."""

from __future__ import annotations

import signal
from typing import Any

import click

from rdmapy._base import units
from rdmapy.cli.nvme_options import common_options
from rdmapy.cli.nvme_secrets import secret_options
from rdmapy.cli.output import print_json, reporting_errors
from rdmapy.cli.quantities import INTEGER, SIZE, integer_from


def _parse_status(ctx: click.Context, _: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    from rdmapy.nvme.wire.cm import CMStatus

    names = {status.name.lower().replace("_", "-"): status for status in CMStatus}
    try:
        number = names.get(text.lower().replace("_", "-")) or units.integer(text)
    except ValueError:
        number = -1
    if not 0 <= number <= 0xFFFF:
        raise click.BadParameter(f"use a number from 0 to 65535, or one of {', '.join(names)}")
    return number


def _take_secrets(options: dict[str, Any], hosts: tuple[str, ...]) -> dict[str, Any]:
    """Removes them from `options`, and returns the options of `Target.set_secrets`."""
    from rdmapy.nvme.wire.dhchap import HashFunction
    from rdmapy.nvme.wire.ffdhe import DHGroup

    secrets = {name: options.pop(name) for name in ("dhchap_secret", "dhchap_controller_secret")}
    function, group = options.pop("dhchap_hash"), options.pop("dhchap_dhgroup")
    if secrets["dhchap_secret"] is None and (function or group):
        raise click.UsageError("--dhchap-hash and --dhchap-dhgroup need --dhchap-secret")
    if secrets["dhchap_secret"] is not None and not hosts:
        raise click.UsageError("a secret belongs to a host; name that with --allow-host")
    return secrets | {
        "hash": function and HashFunction[function.upper()],
        "dh_group": group and DHGroup[group.upper()],
    }


@click.command("serve")
@click.option("-a", "--traddr", "address", required=True, metavar="ADDRESS", help="Listen here.")
@click.option(
    "-s",
    "--trsvcid",
    "port",
    type=integer_from(0, 0xFFFF),
    default=4420,
    show_default=True,
    metavar="PORT",
    help="The port; 0 picks a free one.",
)
@click.option("-n", "--nqn", "subsystem", required=True, metavar="NQN", help="The subsystem.")
@click.option("--size", type=SIZE, help="Serve this much memory.  [default: 64M]")
@click.option(
    "--file",
    type=click.Path(dir_okay=False),
    help="Serve this file instead. A missing one is created, with 64M.",
)
@click.option("--block-size", type=SIZE, default=512, show_default=True, help="Bytes in a block.")
@click.option(
    "--allow-host",
    "hosts",
    multiple=True,
    metavar="NQN",
    help="Admit only this host. May be repeated.",
)
@click.option(
    "--first-controller-id",
    type=INTEGER,
    default=1,
    show_default=True,
    metavar="ID",
    help="Where controller ids begin. Servers with one NQN need ids that differ.",
)
@click.option(
    "--reject",
    callback=_parse_status,
    metavar="STATUS",
    help="Reject every connection with this status, such as 6 or no-resources.",
)
@click.option(
    "--dhchap-hash",
    type=click.Choice(["sha256", "sha384", "sha512"]),
    help="Accept only this hash.  [default: the shortest on offer]",
)
@click.option(
    "--dhchap-dhgroup",
    type=click.Choice(["null", *(f"ffdhe{bits}" for bits in (2048, 3072, 4096, 6144, 8192))]),
    help="Accept only this group.  [default: the smallest on offer]",
)
@secret_options
@common_options
def command(hosts: tuple[str, ...], reject: int | None, as_json: bool, **options: Any) -> None:
    """Run a target for testing hosts, until Ctrl-C or SIGTERM.

    It serves discovery and one subsystem with one namespace, and prints one line when it is
    ready. With a secret, each host of --allow-host must prove it. It is a test tool, not a
    storage server.

    \b
    Examples:
      rdmapy nvme serve -a 192.0.2.1 -n nqn.2026-12.test:disk --size 1G
      rdmapy nvme serve -a 192.0.2.1 -n nqn.2026-12.test:disk --reject invalid-ird
    """
    if options["size"] is not None and options["file"] is not None:
        raise click.UsageError("give either --size or --file; a file is served whole")
    secrets = _take_secrets(options, hosts)
    from rdmapy._base.core import core_of
    from rdmapy._base.text import format_address
    from rdmapy.nvme.target.target import Target

    with reporting_errors(as_json=as_json):
        target = Target(**options, allowed_hosts=hosts or None, history=0)
        for host in hosts:
            target.set_secrets(host, **secrets)
        if reject is not None:
            target.reject(reject)
        # A shell has its background jobs ignore Ctrl-C, so that is taken up as well.
        stops = (signal.SIGINT, signal.SIGTERM)
        handlers = {stop: signal.signal(stop, signal.default_int_handler) for stop in stops}
        try:
            with target:
                [namespace] = target.namespaces
                if as_json:
                    names = ("subsystem", "size", "block_size")
                    where = {"address": target.address, "port": target.port}
                    print_json(where | {name: getattr(namespace, name) for name in names})
                else:
                    ending = "" if reject is None else f", rejecting with status {int(reject)}"
                    click.echo(
                        f"serving {target.subsystem} on "
                        f"{format_address((target.address, target.port))}: {namespace.blocks} "
                        f"blocks of {namespace.block_size} bytes{ending}"
                    )
                core_of(target).wait_for_failure()
        except KeyboardInterrupt:
            pass
        finally:
            for stop, handler in handlers.items():
                signal.signal(stop, handler)
