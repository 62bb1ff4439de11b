"""The output of `rdmapy doctor`, and hosts with no RDMA. tests/doctor has the broken hosts."""

import json
import os
from pathlib import Path

import pytest

from tests.support.processes import RDMAPY, invoke_cli, run, run_cli, run_python
from tests.support.resources import no_leaks


def run_without_devices(*arguments):
    folders = [f for f in ("/sys/class/infiniband", "/dev/infiniband") if Path(f).exists()]
    hide = "".join(f"mount -t tmpfs none {folder}; " for folder in folders)
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-ec", hide + 'exec "$@"', "sh"]
    return run([*(wrapper if folders else []), *RDMAPY, *arguments])


@pytest.fixture
def unloadable_rdma_core(tmp_path):
    for name in ("libibverbs.so.1", "librdmacm.so.1"):
        (tmp_path / name).touch()
    search = filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")])
    return {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(search)}


def test_without_rdma_core_doctor_and_the_library_name_the_packages(unloadable_rdma_core):
    done = run_cli("doctor", "192.0.2.7", "--json", env=unloadable_rdma_core)
    document = json.loads(done.stdout)
    library, peer = document["findings"]
    assert (done.returncode, document["ok"], done.stderr) == (2, False, "")
    assert (library["check"], library["level"], peer["level"]) == ("library", "failed", "skipped")
    assert "apt install libibverbs1" in library["fix"]
    words = f"{library['message']}.\n{library['fix']}\n"
    assert run_cli("devices", env=unloadable_rdma_core).stderr == f"rdmapy: {words}"
    for call in ("open_device()", "connect('192.0.2.7', 1)", "listen('192.0.2.7', 0)"):
        failed = run_python(f"import rdmapy; rdmapy.{call}", env=unloadable_rdma_core)
        assert failed.stderr.endswith(f"RdmaUnavailable: {words}")


def test_without_a_device_the_fix_stands_beside_the_finding():
    done = run_without_devices("doctor")
    library, finding, fix, _, summary = done.stdout.splitlines()
    assert done.returncode == 2
    assert library.split()[:2] == ["ok", "library"]
    assert finding.split()[:2] == ["failed", "device"]
    assert fix.split()[0] == "fix:"
    assert all(words in fix for words in ("--lab", "modprobe rdma_rxe", "rdma link add"))
    assert summary == "1 failure, 0 warnings"


def test_without_a_device_devices_fails_in_two_lines():
    done = run_without_devices("devices", "--json")
    document = json.loads(done.stdout)
    assert (done.returncode, document["devices"]) == (2, [])
    assert done.stderr == f"rdmapy: {document['error']['message']}\n"
    assert len(done.stderr.splitlines()) == 2


@pytest.mark.parametrize("timeout", ["0", "-1", "soon"])
def test_a_bad_timeout_is_a_usage_error(timeout):
    done = invoke_cli("doctor", "-W", timeout)
    assert done.returncode == 2
    assert "--timeout" in done.stderr


@pytest.mark.device
def test_a_working_host_passes_and_is_left_as_it_was(rdma_address):
    with no_leaks():
        done = invoke_cli("doctor", rdma_address)
    passed = {line.split()[1] for line in done.stdout.splitlines() if line.startswith("ok")}
    assert done.returncode == 0, done.stdout
    assert passed >= {"library", "device", "port", "cm", "address", "resources", "peer-cm"}
    assert done.stdout.splitlines()[-1].startswith("0 failures")


@pytest.mark.device
def test_a_host_name_cannot_drive_the_terminal():
    done = invoke_cli("doctor", "-I", "198.19.0.9", "\x1b]0;title\x07")
    assert done.returncode == 1
    assert "\\x1b]0;title\\x07 was not tried" in done.stdout
