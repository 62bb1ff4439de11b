"""Runs the scripts in examples/, and the whole programs in the README and the manual."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Their Python blocks are whole programs. Other pages show fragments, or have tests of their own.
RUNNABLE = ["README.md", "docs/connections.md", "docs/rejects.md"]
OUTPUT = {
    "echo_asyncio.py": [f"hello from client {number}" for number in range(3)],
    "remote_memory.py": ["read: a greeting", "written: thank you"],
}


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.device
@pytest.mark.parametrize(
    "script", [path.name for path in sorted((ROOT / "examples").glob("[!t]*.py"))]
)
def test_a_script_prints_what_it_should(script, capsys):
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert sorted(capsys.readouterr().out.splitlines()) == OUTPUT[script]


@pytest.mark.device
@pytest.mark.parametrize("page", RUNNABLE)
def test_the_programs_of_a_page_run(page):
    blocks = python_blocks(page)
    assert blocks
    for block in blocks:
        exec(compile(block, page, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
