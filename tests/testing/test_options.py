"""The plugin beside a suite that has options of the same names, and in a program's process."""

import json
import os

import pytest

from tests.support.processes import PYTHON, run, run_python

QUICK = ["-q", "-p", "no:hypothesispytest", "-p", "no:cacheprovider"]
FLAGS = ["--rdma-device", "--rdma-address", "--nvme-target", "--nvme-subsystem"]
FLAGS += ["--nvme-namespace", "--nvme-host-nqn", "--nvme-allow-writes"]
REPORT = f"""
import json, pathlib
from rdmapy.nvme.host.guards import guards
from rdmapy.testing.options import option

def test_report(pytestconfig):
    seen = {{
        "ours": {{flag: value for flag in {FLAGS} if (value := option(pytestconfig, flag))}},
        "by_flag": pytestconfig.getoption("--nvme-target"),
        "by_dest": pytestconfig.option.nvme_target,
        "guarded": bool(guards),
    }}
    pathlib.Path("seen.json").write_text(json.dumps(seen))
"""


def seen_by(folder, conftest, *arguments, by_name=False, late=False):
    """Only `testpaths` has pytest load the conftest before it parses the arguments."""
    (folder / "pytest.ini").write_text("[pytest]\n" + ("" if late else "testpaths = suite\n"))
    (folder / "suite").mkdir(exist_ok=True)
    (folder / "suite" / "test_report.py").write_text(REPORT)
    loading = "pytest_plugins = ['rdmapy.lab.plugin']\n" * by_name
    (folder / "suite" / "conftest.py").write_text(f"{loading}{conftest}\n")
    env = os.environ | ({"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} if by_name else {})
    run([*PYTHON, "-m", "pytest", *QUICK, *arguments], cwd=folder, env=env, check=True)
    return json.loads((folder / "seen.json").read_text())


@pytest.mark.parametrize("by_name", [False, True])
def test_a_suite_keeps_its_own_flags(tmp_path, by_name):
    conftest = f"def pytest_addoption(parser): [*map(parser.addoption, {FLAGS})]"
    seen = seen_by(tmp_path, conftest, *(f"{flag}=a:b:[" for flag in FLAGS), by_name=by_name)
    assert seen == {"ours": {}, "by_flag": "a:b:[", "by_dest": "a:b:[", "guarded": False}


def test_an_option_that_gave_way_has_another_spelling(tmp_path):
    conftest = "def pytest_addoption(parser): parser.addoption('--nvme-target', required=True)"
    seen = seen_by(tmp_path, conftest, "--nvme-target=theirs", "--rdmapy-nvme-target=ours")
    assert seen["ours"] == {"--nvme-target": "ours"}
    assert (seen["by_flag"], seen["guarded"]) == ("theirs", True)


def test_a_suite_keeps_its_own_dests(tmp_path):
    conftest = """def pytest_addoption(parser):
        parser.addoption("--disk", dest="nvme_target")
        parser.addoption("--force", dest="nvme_allow_writes", action="store_true")"""
    seen = seen_by(tmp_path, conftest, "--disk=theirs", "--force", "--nvme-target=ours")
    assert seen["ours"] == {"--nvme-target": "ours"}
    assert (seen["by_flag"], seen["by_dest"], seen["guarded"]) == ("ours", "theirs", True)


@pytest.mark.parametrize(
    "addition",
    [
        "parser.addoption('--nvme-target', default='theirs')",
        "parser.getgroup('mine').addoption('--disk', dest='nvme_target', default='theirs')",
    ],
)
def test_a_conftest_that_is_found_late_keeps_its_defaults(tmp_path, addition):
    conftest = f"""def pytest_addoption(parser):
        {addition}
        parser.addoption("--nvme-allow-writes", action="store_true", default=True)
        parser.addoption("--unrelated")"""
    seen = seen_by(tmp_path, conftest, late=True)
    assert (seen["ours"], seen["by_dest"], seen["guarded"]) == ({}, "theirs", False)


def test_a_value_after_a_space_is_not_taken_for_a_path(tmp_path):
    conftest = "def pytest_addoption(parser): parser.addoption('--mine')"
    arguments = ["--nvme-target", "2001:db8::7", "--nvme-namespace", "0x10", "--mine=1"]
    seen = seen_by(tmp_path, conftest, *arguments)
    assert seen["ours"] == {"--nvme-target": "2001:db8::7", "--nvme-namespace": 16}
    assert seen["by_flag"] == seen["by_dest"] == "2001:db8::7"


def test_rdmapy_is_neither_rewritten_nor_warned_about(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "def test_it():\n    from rdmapy.mad import header\n"
        "    assert type(header.__loader__).__name__ == 'SourceFileLoader'\n"
    )
    # An editable install does not have pytest mark the package, as a wheel does.
    (tmp_path / "conftest.py").write_text("import pytest; pytest.register_assert_rewrite('rdmapy')")
    code = """
        import sys, rdmapy, pytest
        finders = [*sys.meta_path]
        assert [pytest.main(sys.argv[1:]) for _ in range(2)] == [0, 0]
        assert sys.meta_path == finders
    """
    assert "warning" not in run_python(code, *QUICK, cwd=tmp_path, check=True).stdout
