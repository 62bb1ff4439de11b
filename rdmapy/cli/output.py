"""How every command prints results and failures."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import NoReturn

import click

from rdmapy._base.text import escape
from rdmapy.errors import RdmaError, RdmaUnavailable

FAILED = 1
CANNOT_RUN = 2

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def describe_error(error: BaseException) -> dict[str, object]:
    """The `error` member of a JSON document."""
    described: dict[str, object] = {"message": str(error)}
    for name in ("reason", "nvme_status"):
        if isinstance(value := getattr(error, name, None), int):
            described[name] = int(value)
    return described


def fail(
    error: BaseException, *, as_json: bool = False, document: Mapping[str, object] | None = None
) -> NoReturn:
    """Report `error` and exit. With `as_json` it is also printed as part of `document`."""
    if as_json:
        print_json({**(document or {}), "error": describe_error(error)})
    click.echo("rdmapy: " + "\n".join(map(escape, str(error).split("\n"))), err=True)
    peer_failed = isinstance(error, RdmaError) and not isinstance(
        error, RdmaUnavailable | ValueError
    )
    raise SystemExit(FAILED if peer_failed else CANNOT_RUN)


@contextlib.contextmanager
def reporting_errors(*, as_json: bool = False) -> Iterator[None]:
    """Turn the errors that a user can cause into a message and an exit status."""
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly when the reader has gone
    except (RdmaError, ValueError, OSError) as error:
        fail(error, as_json=as_json)
