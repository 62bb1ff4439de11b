"""`rdmapy lab`: run a program in a throwaway guest that has Soft-RoCE."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from rdmapy.cli.output import fail, reporting_errors
from rdmapy.cli.quantities import MEBIBYTES, SECONDS, SHARE, SIZE
from rdmapy.lab.provider import PROVIDERS

# As timeout(1) and the shell have them, to stay clear of the program's own.
TIMED_OUT, GUEST_DIED, NOT_FOUND, INTERRUPTED = 124, 125, 127, 130


@click.group("lab")
def command() -> None:
    """Run programs in a throwaway guest that has Soft-RoCE.

    \b
    Example:
      rdmapy lab run -- ibv_devinfo
    """


@command.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--kernel", metavar="KERNEL", help="6.12 (the default), 6.1, latest, a .deb or a vmlinuz."
)
@click.option(
    "--provider",
    type=click.Choice(PROVIDERS),
    help="Soft-RoCE (rxe, the default) or Soft-iWARP (siw).",
)
@click.option("--cpus", type=int, default=1, show_default=True, help="The guest's CPUs.")
@click.option(
    "--memory",
    type=MEBIBYTES,
    default=2048,
    show_default=True,
    help="Its memory, in MiB if no unit is given.",
)
@click.option("--timeout", type=SECONDS, help="Stop the guest after this long.")
@click.option(
    "--share",
    multiple=True,
    type=click.Path(exists=True, file_okay=False),
    help="A folder that the guest may write. May be repeated.",
)
@click.option("--link", is_flag=True, help="Join two more devices, 198.51.100.1 and .2, by a wire.")
@click.option("--delay", type=SECONDS, help="The link's delay each way, such as 5ms.")
@click.option("--loss", type=SHARE, help="Its loss each way, such as 1%.")
@click.option("--mtu", type=SIZE, help="Its Ethernet MTU.  [default: 4200]")
@click.option("--pcap", type=click.Path(dir_okay=False), help="Write its packets to this file.")
@click.option("--count-instructions", is_flag=True, help="Make the clock run 1 ns an instruction.")
@click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    program: tuple[str, ...],
    link: bool,
    delay: float | None,
    loss: float | None,
    mtu: int | None,
    **options: Any,
) -> None:
    """Run PROGRAM as root in a guest that has rxe0 or siw0 on 192.0.2.1 and 2001:db8::1.

    The guest has this machine's files, working folder and environment, and no network card.
    What it writes outside --share is discarded. The link's settings imply --link. The exit
    status is the program's, or 124 after --timeout, or 125 if the guest died.

    \b
    Examples:
      rdmapy lab run -- python my_script.py
      rdmapy lab run --loss 1% --pcap link.pcap -- python my_script.py 198.51.100.2
    """
    from rdmapy.lab import Link

    if link or any(value is not None for value in (delay, loss, mtu, options["pcap"])):
        with reporting_errors():
            options["link"] = Link()
            options["link"].set(delay=delay, loss=loss, mtu=mtu)
    run_and_exit(program, **options)


def run_and_exit(program: Sequence[str], *, as_json: bool = False, **options: Any) -> NoReturn:
    """Run `program` in the lab and exit as it did."""
    from rdmapy import lab
    from rdmapy._base.text import escape

    with reporting_errors(as_json=as_json):
        try:
            status = lab.run(program, **options).returncode
        except KeyboardInterrupt as interrupt:
            status = getattr(interrupt, "status", INTERRUPTED)
        except FileNotFoundError as error:
            if error.filename != program[0]:
                raise
            click.echo(f"rdmapy: no such program: {escape(error.filename)}", err=True)
            status = NOT_FOUND
        except lab.LabError as error:
            with contextlib.suppress(SystemExit):  # the usual report, with a status of our own
                fail(error, as_json=as_json)
            status = TIMED_OUT if isinstance(error, lab.LabTimeout) else GUEST_DIED
    raise SystemExit(status)
