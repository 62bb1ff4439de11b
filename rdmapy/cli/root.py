"""The top-level group and its options."""

from __future__ import annotations

import importlib

import click

from rdmapy import __version__

COMMANDS = ("ping", "devices", "doctor", "decode", "bench", "nvme", "lab")


class _LazyGroup(click.Group):
    """Imports a command only when it is named, to keep start-up short."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"rdmapy.cli.{cmd_name}").command
        return command


@click.group(cls=_LazyGroup)
@click.version_option(__version__, prog_name="rdmapy", message="%(prog)s %(version)s")
def main() -> None:
    """Test, measure and troubleshoot RDMA."""
