"""`rdmapy nvme discover`."""

from __future__ import annotations

from typing import Any

import click

from rdmapy._base.text import escape
from rdmapy.cli.nvme_options import plain, target_options, without_effect
from rdmapy.cli.output import print_json, reporting_errors

_KINDS = {1: "referral", 2: "subsystem", 3: "discovery"}


@click.command("discover")
@target_options
@click.option("--follow-referrals", is_flag=True, help="Also ask the services that it refers to.")
@without_effect("-n", "--nqn")
@without_effect("-k", "--keep-alive-tmo")
@without_effect("-Q", "--queue-size")
@without_effect("-p", "--persistent", is_flag=True)
def command(as_json: bool, **options: Any) -> None:
    """List the subsystems that a target offers this host.

    \b
    Example:
      rdmapy nvme discover -a 192.0.2.7
    """
    from rdmapy import nvme

    with reporting_errors(as_json=as_json):
        entries = nvme.discover(**options)
    if as_json:
        print_json({"entries": [plain(entry) | {"port": entry.port} for entry in entries]})
        return
    rows = [("TYPE", "TRANSPORT", "ADDRESS", "PORT", "NQN")] + [
        (
            _KINDS.get(entry.subsystem_type, f"type {entry.subsystem_type}"),
            entry.transport.text.lower(),
            escape(entry.address),
            escape(entry.service_id),
            escape(entry.subsystem_nqn),
        )
        for entry in entries
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
