"""The options that name a target, spelt as nvme-cli spells them, and the printing of records."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, TypeVar

import click

from rdmapy.cli.output import json_option
from rdmapy.cli.quantities import TIMEOUT

_F = TypeVar("_F", bound=Callable[..., Any])

subsystem_option = click.option(
    "-n", "--nqn", "subsystem", required=True, metavar="NQN", help="The subsystem."
)


def target_options(function: _F) -> _F:
    """Adds `as_json`, and `host`, `port`, `host_nqn`, `source` and `timeout` for `connect`."""
    options = (
        click.option(
            "-a", "--traddr", "host", required=True, metavar="ADDRESS", help="The target."
        ),
        click.option(
            "-s",
            "--trsvcid",
            "port",
            type=click.IntRange(1, 0xFFFF),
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
        click.option("-w", "--host-traddr", "source", metavar="ADDRESS", help="Connect from here."),
        click.option(
            "--timeout",
            type=TIMEOUT,
            default=30,
            show_default=True,
            help="How long to wait for the target.",
        ),
        json_option,
    )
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
