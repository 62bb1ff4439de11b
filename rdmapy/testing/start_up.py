"""Adds the options that give way to a suite's own, and has the write guard in force from the start.

Every pytest run loads this, so its imports wait for use. PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import pytest

from rdmapy.testing import options

if TYPE_CHECKING:
    from rdmapy.testing.write_guard import WriteGuard

# The guards of runs that are over, which go on watching what those left behind.
_earlier_guards: list[WriteGuard] = []


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    config = pluginmanager.get_plugin("pytestconfig")
    assert config is not None
    run = _Run(config, parser)
    names = (name for name, _ in pluginmanager.list_name_plugin())
    if any(name.endswith("conftest.py") for name in names):
        # A conftest's `pytest_plugins` has loaded us, and no hook comes before the parsing now.
        arguments = [
            *config.getini("addopts"),
            *shlex.split(os.environ.get("PYTEST_ADDOPTS", "")),
            *map(os.fspath, config.invocation_params.args),
        ]
        options.add_options(config, parser, arguments)
        run.guard_as_typed(arguments)
    pluginmanager.register(run)


class _Run:
    """The hooks of one run."""

    def __init__(self, config: pytest.Config, parser: pytest.Parser) -> None:
        self._config, self._parser = config, parser
        self._guard: WriteGuard | None = None
        self._undoing = contextlib.ExitStack()
        config.add_cleanup(self._undoing.close)
        for earlier in _earlier_guards:
            self._undoing.enter_context(earlier.during_a_later_run())

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, args: list[str]) -> Iterator[None]:
        options.keep_values_from_paths(self._config, args)
        self.guard_as_typed(args)
        yield
        options.add_options(self._config, self._parser, args)
        self.guard_as_typed(args)  # the flags may have turned out to be the suite's

    def pytest_configure(self) -> None:
        """By now a conftest may have set the options itself."""
        config = self._config
        options.add_options(config, self._parser, [])  # if a test module has loaded us
        options.give_way_to_late_options(config, self._parser)
        target = options.option(config, "--nvme-target")
        if target is not None:
            from rdmapy.testing.nvme_target import parse_address

            parse_address(target)
        self._set_guard(target, options.option(config, "--nvme-allow-writes"))

    def guard_as_typed(self, arguments: Sequence[str]) -> None:
        typed = options.preview(self._config, arguments)
        self._set_guard(typed["--nvme-target"], typed["--nvme-allow-writes"])

    def _set_guard(self, target: str | None, allow_writes: bool) -> None:
        if target is None or allow_writes:
            if self._guard is not None:
                self._guard.lift()
            return
        if self._guard is None:
            from rdmapy.testing.write_guard import WriteGuard

            self._guard = WriteGuard()
            self._config.pluginmanager.register(self._guard)
            self._undoing.callback(self._end, self._guard)
        self._guard.protect(target, options.spelling(self._config, "--nvme-allow-writes"))

    def _end(self, guard: WriteGuard) -> None:
        guard.end_run()
        _earlier_guards.append(guard)
