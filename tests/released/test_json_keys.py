"""Each command's `--json` still prints the keys that it printed when it was released."""

import itertools
import json
import os
from pathlib import Path

import pytest

from rdmapy import nvme
from tests.mad.packets import CAPTURES, REJECTS
from tests.support import compatibility
from tests.support.ping import free_port
from tests.support.processes import RDMAPY, background, invoke_cli, run_cli
from tests.support.resources import wait_for_listener

RELEASE = Path(__file__).parent / "0.1.0"


def check_keys(case, output):
    released = json.loads((RELEASE / "json-keys.json").read_text())[case]
    now = compatibility.key_paths(json.loads(output))
    assert [key for key in released if key not in now] == [], f"{case} printed {output}"


def check(case, *arguments, status=0):
    """`case` is the command, and after any comma the circumstances."""
    done = invoke_cli(*case.partition(",")[0].split(), "--json", *arguments)
    assert done.returncode == status, done.stderr
    check_keys(case, done.stdout)


def test_every_released_command_with_json_has_a_case():
    commands = json.loads((RELEASE / "commands.json").read_text())
    cases = json.loads((RELEASE / "json-keys.json").read_text())
    with_json = {path for path, options in commands.items() if "--json" in options}
    assert with_json == {f"rdmapy {case.partition(',')[0]}" for case in cases}


def test_decode(tmp_path):
    check("decode", REJECTS)
    check("decode, verbose", "-v", REJECTS)
    check("decode, verbose with losses", "-v", CAPTURES / "loss.pcap")
    check("decode, no file", tmp_path / "absent", status=2)


@pytest.mark.parametrize("command", ["devices", "doctor", "ping", "bench"])
def test_without_rdma_core(tmp_path, command):
    for name in ("libibverbs.so.1", "librdmacm.so.1"):
        (tmp_path / name).touch()
    done = run_cli(command, "--json", env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert done.returncode == 2, done.stderr
    check_keys(f"{command}, no rdma-core", done.stdout)


@pytest.mark.needs("infiniband_cm")
@pytest.mark.lab_only
def test_devices_and_doctor(rdma_address):
    check("devices")
    check("doctor", rdma_address)


@pytest.mark.needs("infiniband_cm")
def test_ping(rdma_address):
    check("ping", "-c", 1, "-I", rdma_address)
    check("ping, sweep", "--sweep", "-c", 1, "-I", rdma_address)
    check("ping, gsi", "--gsi", "-c", 1, "-W", 10, rdma_address)
    check("ping, every P_Key", "--gsi", "--all-pkeys", "-c", 1, "-W", 10, rdma_address)
    check("ping, rejected", "-p", free_port(), rdma_address, status=1)
    check("ping, sweep rejected", "--sweep", "-p", free_port(), rdma_address, status=1)


@pytest.mark.needs("infiniband_cm")
def test_bench(rdma_address):
    check("bench", "-s", 64, "-t", 0.001, "-I", rdma_address)
    check("bench, rejected", "-p", free_port(), rdma_address, status=1)


@pytest.mark.parametrize("command", ["ping", "bench"])
def test_the_summary_of_a_server(rdma_address, command):
    port = free_port()
    options = ["--listen", "-p", str(port), rdma_address]
    with background([*RDMAPY, command, "--json", *options]) as server:
        wait_for_listener(port)
        check(f"{command}, port in use", *options, status=1)
        server.terminate()
        check_keys(f"{command}, server", server.communicate(timeout=20)[0])


@pytest.mark.needs("infiniband_cm")
def test_nvme_host_commands(scripted_target):
    where = ("-a", scripted_target.address, "-s", scripted_target.port)
    named = (*where, "-n", scripted_target.subsystem)
    load = (*named, "--count", 2, "--depth", 2)
    check("nvme discover", *where)
    check("nvme identify", *named)
    check("nvme perf", *load)
    check("nvme perf, bad blocks", *load, "--verify", status=1)
    scripted_target.reject(nvme.CMStatus.NO_RESOURCES)
    check("nvme discover, rejected", *where, status=1)
    check("nvme identify, rejected", *named, status=1)
    check("nvme perf, rejected", *load, status=1)


def test_nvme_serve(rdma_address):
    options = ["-a", rdma_address, "-s", "0", "-n", "nqn.2026-12.test:served"]
    check("nvme serve, bad size", *options, "--size", 1000, status=2)
    with background([*RDMAPY, "nvme", "serve", "--json", *options, "--size", "1M"]) as server:
        # The document comes when it is ready, and the output stays open.
        lines = itertools.takewhile(lambda line: line != "}\n", server.stdout)
        check_keys("nvme serve", "".join(lines) + "}")
