"""nvme-cli's options for DH-HMAC-CHAP, each with a twin that reads the secret from a file."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click

if TYPE_CHECKING:
    from rdmapy.nvme.wire.dhchap import Secret

_F = TypeVar("_F", bound=Callable[..., Any])

_OPTIONS = {
    "dhchap_secret": ("-S", "--dhchap-secret", "This host's secret, as DHHC-1:..."),
    "dhchap_controller_secret": (
        "-C",
        "--dhchap-ctrl-secret",
        "The one the controller must prove.",
    ),
}


def refuse_misplaced_secrets(ctx: click.Context, words: list[str]) -> None:
    """Any other option would quote one in its error, or send it. `-s` is easily typed for `-S`."""
    flags = [flag for *both, _ in _OPTIONS.values() for flag in both]
    for before, word in itertools.pairwise(["", *words]):
        start, found, _ = word.partition("DHHC-1:")
        if found and (start.rstrip("= ") or before) not in flags:
            raise click.UsageError(f"a secret goes only after one of {', '.join(flags)}", ctx)


def _parse(_: click.Context, __: click.Parameter, text: str | None) -> Secret | None:
    from rdmapy.nvme.wire.dhchap import Secret

    try:
        return None if text is None else Secret(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _read(ctx: click.Context, option: click.Parameter, name: str | None) -> Secret | None:
    """The file may be a pipe. Its name is not repeated, in case that is part of a secret."""
    from rdmapy.nvme.wire.identity_file import MAX_FILE_SIZE, lines_in

    if name is None or ctx.resilient_parsing:
        return None
    try:
        with click.open_file(name, "rb") as file:
            lines = lines_in(Path("the file"), file.read(MAX_FILE_SIZE + 1))
    except OSError as error:
        raise click.BadParameter(f"cannot read the file: {error.strerror}") from None
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if len(lines) != 1:
        raise click.BadParameter(f"the file must hold one secret, but has {len(lines)} lines")
    return _parse(ctx, option, lines[0][1])


def secret_options(function: _F) -> _F:
    """Adds `dhchap_secret` and `dhchap_controller_secret`."""

    @functools.wraps(function)
    def with_secrets(**options: Any) -> Any:
        for name, (_, flag, _) in _OPTIONS.items():
            from_file = options.pop(f"{name}_file")
            if from_file and options[name]:
                raise click.UsageError(f"{flag} does not go with {flag}-file")
            options[name] = options[name] or from_file
        if options["dhchap_controller_secret"] and not options["dhchap_secret"]:
            raise click.UsageError("--dhchap-ctrl-secret needs --dhchap-secret")
        return function(**options)

    command = cast(_F, with_secrets)
    for name, (short, flag, help) in reversed(_OPTIONS.items()):
        command = click.option(
            f"{flag}-file",
            f"{name}_file",
            metavar="FILE",
            callback=_read,
            help="The same from a file, or - for standard input, so that ps does not show it.",
        )(command)
        command = click.option(short, flag, name, metavar="SECRET", callback=_parse, help=help)(
            command
        )
    return command
