"""`--tos`, which every command that sends has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from rdmapy.cli.quantities import integer_from

_F = TypeVar("_F", bound=Callable[..., Any])


def tos_option(*short: str) -> Callable[[_F], _F]:
    """Adds `traffic_class`. `short` is the spelling of the tool that the command resembles."""
    return click.option(
        *short,
        "--tos",
        "traffic_class",
        type=integer_from(0, 0xFF),
        metavar="BYTE",
        help="The traffic class, as a whole TOS byte: 104 or 0x68 is DSCP 26.",
    )
