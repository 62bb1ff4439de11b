"""The plugin as a user's project meets it. test_packaging.py runs `--rdma-lab` itself."""

import pytest

from tests.support.processes import PYTHON, run


def run_pytest(folder, source, *options):
    (folder / "test_mine.py").write_text(source)
    return run([*PYTHON, "-m", "pytest", "-q", *options], cwd=folder)


def test_an_unused_plugin_loads_none_of_the_library(tmp_path):
    source = "import sys\ndef test_modules(): print('', *sys.modules)"
    loaded = set(run_pytest(tmp_path, source, "-s").stdout.split())
    assert "rdmapy.lab.plugin" in loaded
    assert not loaded & {
        "rdmapy._native._cffi",
        "rdmapy.lab.launch",
        "rdmapy.nvme",
        "cffi",
        "click",
    }


@pytest.mark.parametrize("fixture", ["rdma_device", "rdma_link"])
def test_a_fixture_that_cannot_be_had_fails_with_advice(tmp_path, fixture):
    done = run_pytest(tmp_path, f"def test_it({fixture}): pass", "--rdma-device=absent0")
    assert done.returncode == 1
    assert "pytest --rdma-lab" in done.stdout
    assert "Traceback" not in done.stdout


def test_a_wrong_kernel_is_a_usage_error(tmp_path):
    done = run_pytest(tmp_path, "", "--rdma-lab", "--rdma-lab-kernel=newest")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "kernel must be a series" in done.stderr


def test_pair_is_connected_both_ways(rdma_pair):
    client, server = rdma_pair
    client.send(b"question")
    assert server.recv(timeout=10) == b"question"
    server.send(b"answer")
    assert client.recv(timeout=10) == b"answer"
