"""Runs the present pytest command again, inside the guest."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from rdmapy.errors import RdmaUnavailable
from rdmapy.lab.errors import LabError
from rdmapy.lab.initramfs import Share
from rdmapy.lab.launch import (
    can_share,
    checked_machine,
    checked_share,
    make_job,
    python_command,
    run_job,
)

_AS_PYTHON_M_PYTEST = (
    "import runpy; runpy.run_module('pytest', run_name='__main__', alter_sys=True)"
)

# The options with which pytest and its common plugins name what they write.
_REPORT_OPTIONS = (
    *("xmlpath", "log_file", "debug", "basetemp", "htmlpath", "report_log"),
    *("json_report_file", "allure_report_dir", "cov_report"),
)


def run_pytest_in_lab(config: pytest.Config) -> int:
    option = config.option
    arguments = [os.fspath(argument) for argument in config.invocation_params.args]
    command = python_command(_AS_PYTHON_M_PYTEST, arguments)
    # Until now pytest has been holding standard input back.
    if capture := config.pluginmanager.get_plugin("capturemanager"):
        capture.suspend_global_capture(in_=True)
    reads_input = option.usepdb or option.trace or option.capture == "no" or os.isatty(0)
    try:
        machine = checked_machine(option.rdma_lab_cpus, option.rdma_lab_memory, False)
        shares = [*map(checked_share, option.rdma_lab_share), *_output_shares(config)]
        status, _ = run_job(
            make_job(command, shares, config.invocation_params.dir, _environment()),
            machine,
            kernel=option.rdma_lab_kernel,
            provider=option.rdma_lab_provider,
            timeout=option.rdma_lab_timeout,
            input=None if reads_input else b"",
        )
    except LabError as error:
        print(f"\nrdmapy: {error}", file=sys.stderr)
        return pytest.ExitCode.INTERNAL_ERROR
    except (RdmaUnavailable, ValueError, OSError) as error:
        raise pytest.UsageError(f"--rdma-lab: {error}") from None
    except KeyboardInterrupt:
        return pytest.ExitCode.INTERRUPTED
    return status


def _environment() -> dict[str, str]:
    # /tmp may be shared for a report, and temporary files belong in the guest.
    env = {**os.environ, "TMPDIR": "/dev/shm"}
    if sys.stdout.isatty():  # the guest sees a pipe
        env.setdefault("COLUMNS", str(shutil.get_terminal_size().columns))
        if "NO_COLOR" not in env:
            env.setdefault("PY_COLORS", "1")
    return env


def _output_shares(config: pytest.Config) -> list[Share]:
    """The project's folder, the working folder, and those that reports go to."""
    here = config.invocation_params.dir
    folders = {config.rootpath.resolve(), here.resolve()}
    for report in _report_paths(config):
        folder = (here / os.path.expanduser(os.path.expandvars(report))).resolve().parent
        folder.mkdir(parents=True, exist_ok=True)
        folders.add(folder)
    folders = {folder for folder in folders if can_share(folder) and os.access(folder, os.W_OK)}
    return [
        Share(folder, folder, cached=True)
        for folder in folders
        if folders.isdisjoint(folder.parents)
    ]


def _report_paths(config: pytest.Config) -> Iterator[str | Path]:
    for name in _REPORT_OPTIONS:
        value = getattr(config.option, name, None)
        for path in value.values() if isinstance(value, dict) else [value]:
            if path and isinstance(path, str | Path):
                yield path
