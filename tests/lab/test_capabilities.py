import pytest

from rdmapy.lab import guest
from tests.support.capabilities import CAPABILITIES, lacking
from tests.support.processes import PYTHON, ROOT, run


@pytest.mark.lab_only
def test_each_provider_has_what_it_is_known_to_have():
    """A query that went wrong would deselect tests, and nothing would fail."""
    known = {"rxe": CAPABILITIES.keys() - {"iwarp"}, "siw": {"iwarp", "shared_receives"}}
    assert CAPABILITIES.keys() - lacking(CAPABILITIES) == known[guest.provider()]


@pytest.mark.needs("iwarp")
@pytest.mark.lab_only
def test_soft_iwarp_takes_the_place_of_soft_roce(rdma_device):
    assert rdma_device.name == "siw0"
    assert "rxe" not in run(["rdma", "link"], check=True).stdout


def test_a_misspelt_capability_stops_the_run(tmp_path):
    test = tmp_path / "test_mine.py"
    test.write_text("import pytest\n@pytest.mark.needs('telegrams')\ndef test_it(): pass")
    options = ["-c", ROOT / "pyproject.toml", "-p", "tests.conftest", "-p", "no:cacheprovider"]
    done = run([*PYTHON, "-m", "pytest", *options, test], cwd=ROOT)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "but the capabilities are datagrams" in done.stderr
