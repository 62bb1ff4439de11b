"""The `rdmapy` command. Each subcommand is the `command` of the module with its name."""

from rdmapy.cli.root import main

__all__ = ["main"]
