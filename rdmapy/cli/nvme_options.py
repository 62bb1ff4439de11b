"""The options that name a target, spelt as nvme-cli spells them, and the printing of records."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click

from rdmapy.cli.nvme_secrets import secret_options
from rdmapy.cli.output import json_option
from rdmapy.cli.quantities import INTEGER, SECONDS, TIMEOUT, integer_from
from rdmapy.cli.tos import tos_option

if TYPE_CHECKING:
    import uuid

_F = TypeVar("_F", bound=Callable[..., Any])

subsystem_option = click.option(
    "-n", "--nqn", "subsystem", required=True, metavar="NQN", help="The subsystem."
)
keep_alive_option = click.option(
    "-k",
    "--keep-alive-tmo",
    "keep_alive",
    type=SECONDS,
    default=5,
    show_default=True,
    help="The silence after which either side gives up; 0 for never.",
)

# What people paste from `nvme connect`. It tunes a lasting connection of the kernel's.
_KERNEL_OPTIONS = (
    ("-i", "--nr-io-queues"), ("-W", "--nr-write-queues"), ("-P", "--nr-poll-queues"),
    ("-c", "--reconnect-delay"), ("-l", "--ctrl-loss-tmo"), ("--fast_io_fail_tmo",),
)  # fmt: skip


def without_effect(*flags: str, is_flag: bool = False) -> Callable[[_F], _F]:
    """An option of nvme-cli's that is taken, so that a pasted line runs, and warned about."""

    def warn(ctx: click.Context, _: click.Parameter, value: object) -> None:
        if value and not ctx.resilient_parsing:
            click.echo(f"rdmapy: warning: {flags[-1]} has no effect here", err=True)

    # To click, an explicit `is_flag=False` means that the value is optional.
    return click.option(
        *flags, is_flag=is_flag or None, hidden=True, expose_value=False, callback=warn
    )


def nsid_option(help: str) -> Callable[[_F], _F]:
    return click.option("--nsid", "--namespace-id", "nsid", type=INTEGER, metavar="NSID", help=help)


def _check_transport(_: click.Context, __: click.Parameter, name: str | None) -> None:
    if name is not None and name.lower() != "rdma":
        raise click.BadParameter(f"rdmapy speaks NVMe over RDMA only, not {name!r}")


def _parse_host_id(_: click.Context, __: click.Parameter, text: str | None) -> uuid.UUID | None:
    from rdmapy.nvme.wire.nqn import parse_host_id

    try:
        return None if text is None else parse_host_id(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def common_options(function: _F) -> _F:
    """Adds `as_json`, in both spellings, `traffic_class` and the transport."""

    @functools.wraps(function)
    def with_one_format(as_json: bool, output_format: str | None, **options: Any) -> Any:
        if as_json and output_format == "normal":
            raise click.UsageError("--json does not go with --output-format normal")
        return function(as_json=as_json or output_format == "json", **options)

    return _add(
        cast(_F, with_one_format),
        click.option(
            "-t",
            "--transport",
            metavar="rdma",
            expose_value=False,
            callback=_check_transport,
            help="The only transport.",
        ),
        tos_option("-T"),
        json_option,
        click.option(
            "-o",
            "--output-format",
            type=click.Choice(["normal", "json"]),
            help="json is the same as --json.",
        ),
    )


def target_options(function: _F) -> _F:
    """Adds the common ones, the secrets, and the other options of `nvme.discover`."""
    return _add(
        common_options(secret_options(function)),
        click.option(
            "-a", "--traddr", "host", required=True, metavar="ADDRESS", help="The target."
        ),
        click.option(
            "-s",
            "--trsvcid",
            "port",
            type=integer_from(1, 0xFFFF),
            default=4420,
            show_default=True,
            metavar="PORT",
            help="Its port.",
        ),
        click.option(
            "-q",
            "--hostnqn",
            "host_nqn",
            metavar="NQN",
            help="This host's name.  [default: /etc/nvme/hostnqn, or a made-up one]",
        ),
        click.option(
            "-I",
            "--hostid",
            "host_id",
            metavar="UUID",
            callback=_parse_host_id,
            help="This host's id.  [default: /etc/nvme/hostid, or one made from the name]",
        ),
        click.option("-w", "--host-traddr", "source", metavar="ADDRESS", help="Connect from here."),
        click.option(
            "--timeout",
            type=TIMEOUT,
            default=30,
            show_default=True,
            help="How long to wait for the target.",
        ),
        *(without_effect(*flags) for flags in _KERNEL_OPTIONS),
        without_effect("-D", "--duplicate-connect", is_flag=True),
    )


def _add(function: _F, *options: Callable[[_F], _F]) -> _F:
    for option in reversed(options):
        function = option(function)
    return function


def plain(value: Any) -> Any:
    """A record as JSON holds it: numbers, text, lists and objects. Bytes are in hex."""
    import dataclasses

    from rdmapy.nvme.wire.properties import Version

    if isinstance(value, enum.Enum):
        return value.value
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, Version):
        fields = (field.name for field in dataclasses.fields(value) if field.repr)
        return {name: plain(getattr(value, name)) for name in fields}
    return str(value)
