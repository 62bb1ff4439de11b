"""The types of the options that take a number, a size, a time or a share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from rdmapy._base import units


class Quantity(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """What `parse` makes of the text, if that lies in the range `within`."""

    def __init__(
        self,
        name: str,
        parse: Callable[[str], Any],
        within: click.IntRange | click.FloatRange | None = None,
    ) -> None:
        self.name = name
        self._parse = parse
        self._within = within

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            number = self._parse(str(value))
        except ValueError as error:
            self.fail(f"{value!r} is {error}", param, ctx)
        return self._within.convert(number, param, ctx) if self._within else number


def integer_from(low: int, high: int) -> Quantity:
    return Quantity("integer", units.integer, click.IntRange(low, high))


# For options whose range the library checks.
INTEGER = Quantity("integer", units.integer)
SIZE = Quantity("size", units.size)
MEBIBYTES = Quantity("size", units.mebibytes)
SECONDS = Quantity("seconds", units.seconds)
SHARE = Quantity("share", units.share)

TIMEOUT = Quantity("seconds", units.seconds, click.FloatRange(0, min_open=True))
