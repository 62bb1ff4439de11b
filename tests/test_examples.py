"""Runs the scripts in examples/."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OUTPUT = {
    "echo_asyncio.py": [f"hello from client {number}" for number in range(3)],
    "remote_memory.py": ["read: a greeting", "written: thank you"],
}


@pytest.mark.device
@pytest.mark.parametrize(
    "script", [path.name for path in sorted((ROOT / "examples").glob("[!t]*.py"))]
)
def test_a_script_prints_what_it_should(script, capsys):
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert sorted(capsys.readouterr().out.splitlines()) == OUTPUT[script]
