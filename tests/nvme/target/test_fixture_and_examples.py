import pytest

from tests.support.processes import ROOT

EXAMPLE = ROOT / "examples" / "test_nvme_faults.py"
RAISING = """

def test_with_a_broken_rule(scripted_target):
    scripted_target.on().call(lambda seen: 1 / 0)
    connect(scripted_target).close()
"""


@pytest.mark.device
def test_the_example_passes_and_a_rule_that_raises_fails_its_test(tmp_path, rdma_address):
    (tmp_path / "test_user.py").write_text(EXAMPLE.read_text() + RAISING)
    reports = []

    class Recorder:
        def pytest_runtest_logreport(self, report):
            reports.append(report)

    options = ["--assert=plain", "--tb=line", f"--rdma-address={rdma_address}", "--capture=no"]
    without = [f"-pno:{name}" for name in ("timeout", "cacheprovider", "hypothesispytest")]
    pytest.main([str(tmp_path), *options, *without, "-pno:faulthandler"], plugins=[Recorder()])
    [failed] = [report for report in reports if not report.passed]
    assert (failed.when, failed.location[2]) == ("call", "test_with_a_broken_rule")
    assert "ZeroDivisionError" in str(failed.longrepr)
    assert len(reports) == 4 * 3
