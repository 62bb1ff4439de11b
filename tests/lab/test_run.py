"""Each boot costs seconds, so one boot answers as many questions as it can."""

import math
import os
import signal
import sys
import time
from pathlib import Path

import dpkt
import pytest

from rdmapy import lab
from rdmapy.errors import RdmaUnavailable
from rdmapy.lab.host import kvm_works, time_stamp_khz, time_stamp_khz_in
from rdmapy.lab.relay import Output
from tests.support.processes import RDMAPY, background, run, run_cli, wait_until

EVERY_BYTE = bytes(range(256)) * 4096
AWKWARD = 'it\'s $HOME; "a\\b"\n*'


def guest_of(process):
    """The id of the QEMU that `process` has started, if it has."""
    found = run(["pgrep", "--parent", str(process.pid), "qemu"]).stdout
    return found.strip() or None


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.fixture(scope="module")
def one_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    shared = folder / "shared, with a comma"
    shared.mkdir()
    script = """
        cat
        echo complaint >/dev/stderr
        echo discarded >private
        printf '%s\\0' "$PWD" "$1" "$VALUE" "$(id -u)" "$(nproc)" "$(ls /sys/class/net)" \\
            "$(cat /sys/class/infiniband/rxe0/ports/1/gids/[12])" \\
            "$(date +%s)" "$(dmesg)" >"$(echo shared*)/facts"
        sleep 1000 &
        exit 42
    """
    began = time.time()
    done = lab.run(
        ["bash", "-c", script, "bash", AWKWARD],
        cwd=folder,
        env={"PATH": os.environ["PATH"], "VALUE": AWKWARD},
        provider="rxe",
        cpus=2,
        share=[shared],
        input=EVERY_BYTE,
        capture_output=True,
        timeout=10**400,
    )
    names = ("cwd", "argument", "variable", "uid", "cpus", "interfaces", "gids", "time", "log")
    facts = dict(zip(names, (shared / "facts").read_text().split("\0"), strict=False))
    return done, folder, {**facts, "began": began, "ended": time.time()}


@pytest.mark.boots
class TestOneRun:
    def test_streams_arrive_whole_and_apart(self, one_run):
        done, _, _ = one_run
        assert done.stdout == EVERY_BYTE
        assert done.stderr == b"complaint\n"

    def test_status_comes_back_though_a_background_process_lingers(self, one_run):
        assert one_run[0].returncode == 42

    def test_program_gets_its_folder_arguments_and_environment_as_root(self, one_run):
        _, folder, facts = one_run
        assert facts["cwd"] == str(folder)
        assert facts["argument"] == facts["variable"] == AWKWARD
        assert (facts["uid"], facts["cpus"]) == ("0", "2")

    def test_only_the_shared_folder_is_written(self, one_run):
        assert [path.name for path in one_run[1].iterdir()] == ["shared, with a comma"]

    def test_the_clock_keeps_the_time_of_the_host(self, one_run):
        _, _, facts = one_run
        assert facts["began"] - 2 <= int(facts["time"]) <= facts["ended"] + 2
        if not kvm_works() and time_stamp_khz():
            assert f"Detected {time_stamp_khz() / 1000:.3f} MHz" in facts["log"]

    def test_guest_has_soft_roce_and_no_network_card(self, one_run):
        _, _, facts = one_run
        assert facts["interfaces"].split() == ["lab0", "lo"]
        assert set(facts["gids"].split()) == {
            "0000:0000:0000:0000:0000:ffff:c000:0201",
            "2001:0db8:0000:0000:0000:0000:0000:0001",
        }


@pytest.mark.boots
def test_ctrl_c_reaches_a_program_on_the_link_and_its_capture_is_kept(tmp_path):
    script = """
        trap 'echo summary; exit 3' INT
        rping -c -a 198.51.100.2 2>/dev/null
        cat /sys/class/net/wa/mtu
        while :; do sleep 0.1; done
    """
    options = [
        "--provider",
        "rxe",
        "--delay",
        "20ms",
        "--mtu",
        "1500",
        "--pcap",
        tmp_path / "link.pcap",
    ]
    command = [*RDMAPY, "lab", "run", *options, "--", "bash", "-c", script]
    # A shell's background job, as CI may be, inherits SIGINT ignored.
    with background(command, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)) as process:
        assert process.stdout.readline() == "1500\n"
        guest = guest_of(process)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[0] == "summary\n"
    assert process.returncode == 3
    assert guest is not None
    assert has_ended(guest)
    with open(tmp_path / "link.pcap", "rb") as file:
        request, reject = (stamp for stamp, _ in dpkt.pcap.Reader(file))
    assert reject - request >= 0.02


@pytest.mark.boots
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
def test_killing_the_lab_leaves_no_qemu(number):
    with background([*RDMAPY, "lab", "run", "--", "sleep", "1000"]) as process:
        guest = wait_until(lambda: guest_of(process), timeout=240)
        process.send_signal(number)
        wait_until(lambda: has_ended(guest))


@pytest.mark.boots
def test_a_guest_that_dies_shows_its_console():
    done = run_cli("lab", "run", "sh", "-c", "echo c >/proc/sysrq-trigger", timeout=240)
    assert done.returncode == 125
    assert "The guest died while the program ran" in done.stderr
    assert "Kernel panic" in done.stderr


@pytest.mark.boots
def test_timeout_stops_the_guest():
    done = run_cli("lab", "run", "--timeout", "500ms", "sleep", "1000", timeout=240)
    assert done.returncode == 124
    assert "stopped after 0.5 s" in done.stderr


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"command": "ls -l"}, TypeError, "list"),
        ({"command": []}, ValueError, "empty"),
        ({"command": ["no-such-program"]}, FileNotFoundError, "no-such-program"),
        ({"command": ["true", "\0"]}, ValueError, "null"),
        ({"cpus": 0}, ValueError, "cpus"),
        ({"memory": 2}, ValueError, "MiB"),
        ({"cpus": 1.5}, TypeError, "cpus"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"timeout": math.nan}, ValueError, "timeout"),
        ({"timeout": "5s"}, TypeError, "timeout"),
        ({"input": 5}, TypeError, "input must be bytes"),
        ({"input": "text"}, TypeError, "input must be bytes"),
        ({"link": True}, TypeError, "link must be a Link"),
        ({"provider": "mlx5"}, ValueError, "provider must be rxe"),
        ({"cpus": 2, "count_instructions": True}, ValueError, "one CPU"),
        ({"share": "/tmp"}, TypeError, "list"),
        ({"share": ["/"]}, ValueError, "needs its own"),
        ({"share": [__file__]}, ValueError, "not a folder"),
        ({"pcap": "link.pcap"}, ValueError, "needs a link"),
        ({"kernel": "newest"}, ValueError, "series"),
        ({"kernel": __file__}, ValueError, "not an x86 Linux kernel"),
    ],
)
def test_mistakes_are_refused_before_any_boot(options, error, complaint, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(error, match=complaint) as caught:
        lab.run(**{"command": ["true"], **options})
    assert caught.type is error  # no private class shows in the traceback


def test_a_wrong_provider_in_the_environment_is_blamed_on_its_variable(monkeypatch):
    monkeypatch.setenv("RDMAPY_LAB_PROVIDER", "iwarp")
    done = run_cli("--lab", "ping")
    assert done.returncode == 2
    assert "RDMAPY_LAB_PROVIDER must be rxe (Soft-RoCE) or siw" in done.stderr


def test_a_missing_program_names_its_package(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RdmaUnavailable, match=r"apt install qemu-system-x86 .*dnf install"):
        lab.run([sys.executable])


@pytest.mark.parametrize("step", [1, 2, 3, 100])
def test_output_ends_at_its_mark_however_it_is_cut(step):
    text, got = b"a\xfe\xfeEN\xfe", bytearray()
    output, stream = Output(got.extend, b"\xfeEND"), text + b"\xfeEND"
    for start in range(0, len(stream), step):
        assert not output.ended
        output.feed(stream[start : start + step])
    assert (got, output.ended) == (text, True)


@pytest.mark.parametrize(
    ("cpuinfo", "khz"),
    [
        ("cpu MHz\t\t: 800.000\nbogomips\t: 5200.00\n", 2_600_000),
        ("cpu MHz\t\t: 2596.132\nbogomips\t: 2596.13\n", None),
        ("BogoMIPS\t: 50.00\n", None),
    ],
    ids=["linux", "gvisor", "arm"],
)
def test_the_guest_is_told_a_rate_only_if_the_host_measured_one(cpuinfo, khz):
    assert time_stamp_khz_in(cpuinfo) == khz
