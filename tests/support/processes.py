"""Other processes: Python, the command line, and peers. Results are text."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from rdmapy import lab

NOBODY = 65534
PYTHON = [sys.executable]
RDMAPY = [sys.executable, "-m", "rdmapy"]
ROOT = Path(__file__).parents[2]


def run(command, *, timeout=60, check=False, **options):
    """Run to the end. With `check`, a failure shows the command's output."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    if options.get("user") is not None:
        open_paths_to_all()
        options = {"group": options["user"], "extra_groups": [], **options}
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    if check:
        assert done.returncode == 0, f"{command}: {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def run_python(code, *arguments, **options):
    return run([*PYTHON, "-c", textwrap.dedent(code), *map(str, arguments)], **options)


def run_cli(*arguments, **options):
    """Run `rdmapy` as a process. `invoke_cli` is seconds faster in the guest."""
    return run([*RDMAPY, *map(str, arguments)], **options)


def invoke_cli(*arguments):
    """Run `rdmapy` in this process. The result is shaped like that of `run_cli`."""
    from click.testing import CliRunner

    from rdmapy.cli import main

    words = [str(argument) for argument in arguments]
    result = CliRunner().invoke(main, words, prog_name="rdmapy", catch_exceptions=False)
    return subprocess.CompletedProcess(words, result.exit_code, result.stdout, result.stderr)


@contextlib.contextmanager
def background(command, **options):
    """A running process with its output on pipes, killed when the block ends."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **{**pipes, **options}) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, *, timeout=20):
    """Return the first true result of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout} s"
        time.sleep(0.02)
    return result


def open_paths_to_all():
    """Python or the checkout may be in root's home folder. The guest's changes are discarded."""
    assert lab.inside(), "a test that changes user must be marked lab_only"
    for folder in {*Path(sys.executable).resolve().parents, *ROOT.parents}:
        mode = folder.stat().st_mode
        if not mode & 0o001:
            os.chmod(folder, mode | 0o001)
