"""Today's Python API, command line and pytest plugin, against those that were released."""

import json
import os
import re
from pathlib import Path

import pytest

from rdmapy.cli import main
from tests.support import compatibility
from tests.support.processes import PYTHON, run

RELEASE = Path(__file__).parent / "0.1.0"

# The options are only parsed, so none of them boots a guest or reaches a target.
CONFTEST = """
import json, pathlib

released = json.loads(pathlib.Path("released.json").read_text())
parsers = []

def pytest_addoption(parser):
    parsers.append(parser)

def parse(arguments, name):
    return getattr(parsers[0].parse_known_args(arguments.split()), name, "no such option")

def pytest_sessionstart(session):
    options = {}
    for words, old in released["options"].items():
        name = old["name"]
        options[words] = {"name": name, "default": parse("", name), "value": parse(words, name)}
    ini = {name: session.config.getini(name) for name in released["ini"]}
    markers = [line.split(":")[0].split("(")[0] for line in session.config.getini("markers")]
    now = {"options": options, "ini": ini, "markers": markers}
    pathlib.Path("now.json").write_text(json.dumps(now))
"""


def test_the_python_api_is_compatible():
    promises = (RELEASE / "python.txt").read_text().splitlines()
    assert list(compatibility.python_breaks(promises)) == []


def test_the_command_line_is_compatible():
    released = json.loads((RELEASE / "commands.json").read_text())
    now = compatibility.describe_commands(main, "rdmapy")
    assert list(compatibility.command_breaks(released, now)) == []


@pytest.mark.parametrize(
    ("options", "environment"),
    [([], {}), (["-p", "rdmapy.lab.plugin"], {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})],
    ids=["by its entry point", "by name"],
)
def test_the_pytest_plugin_is_compatible(tmp_path, options, environment):
    released = json.loads((RELEASE / "pytest.json").read_text())
    (tmp_path / "released.json").write_text(json.dumps(released))
    (tmp_path / "conftest.py").write_text(CONFTEST)
    command = [*PYTHON, "-m", "pytest", "--fixtures", "--color=no", *options]
    listing = run(command, cwd=tmp_path, env=os.environ | environment, check=True).stdout
    listed = re.findall(r"^(\w+)(?: \[(\w+) scope\])? -- ", listing, re.MULTILINE)
    scopes = {name: scope or "function" for name, scope in listed}
    now = json.loads((tmp_path / "now.json").read_text())
    assert {name: scopes.get(name) for name in released["fixtures"]} == released["fixtures"]
    assert (now["options"], now["ini"]) == (released["options"], released["ini"])
    assert set(released["markers"]) <= set(now["markers"])
