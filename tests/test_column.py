"""The command that fills in a column of docs/hardware.md."""

import re

import pytest

from tests.support.column import FEATURES, column, outcomes
from tests.support.processes import PYTHON, ROOT, run


def test_the_table_begins_with_the_features_that_the_command_reports():
    text = (ROOT / "docs/hardware.md").read_text().partition("| Feature |")[2]
    assert re.findall(r"^\| (.*?) \|", text, re.MULTILINE)[: len(FEATURES)] == list(FEATURES)


def test_each_feature_has_tests():
    for _, *starts in FEATURES.values():
        for start in starts:
            file, _, function = start.replace(".", "/", 1).partition(".")
            path = ROOT / "tests" / file
            assert path.is_dir() or f"def {function}" in path.with_suffix(".py").read_text()


def test_a_failure_a_skip_and_a_missing_capability_are_told_apart(tmp_path):
    (tmp_path / "r.xml").write_text(
        """<testsuite>
        <testcase classname="tests.buffers.test_pool" name="test_a"/>
        <testcase classname="tests.buffers.test_pool" name="test_b"><failure/></testcase>
        <testcase classname="tests.nvme.host.test_load" name="test_c"><skipped/></testcase>
        <testcase classname="tests.test_counters" name="test_d"/>
        </testsuite>"""
    )
    verdicts = dict(column(outcomes(tmp_path / "r.xml"), {"gsi"}))
    names = "Pools, caches and fast registration", "NVMe host and target", "Counters", "GSI"
    assert [verdicts[name] for name in names] == ["1 of 2 failed", "not run", "ran", "lacks it"]


@pytest.mark.needs("shared_receives")
def test_it_runs_the_tests_on_the_device_that_it_is_given(rdma_device, rdma_address):
    command = [*PYTHON, "-m", "tests.support.column", rdma_device.name, rdma_address]
    command += ["tests/verbs/test_shared_queue.py", "-kmisuse", "-pno:cacheprovider"]
    printed = run(command, cwd=ROOT, timeout=85, check=True).stdout
    assert "| Shared receive queues | ran |" in printed
    assert "| Counters | not run |" in printed


def test_a_device_that_is_not_there_is_explained():
    done = run([*PYTHON, "-m", "tests.support.column", "absent0", "192.0.2.1"], cwd=ROOT)
    assert (done.returncode, done.stdout) == (2, "")
    assert "RDMA" in done.stderr
    assert "Traceback" not in done.stderr
