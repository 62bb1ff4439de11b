import json
import os
import sysconfig

import click
import pytest

import rdmapy
from rdmapy.cli.root import main
from tests.mad.packets import REJECTS
from tests.support.processes import RDMAPY, invoke_cli, run, run_cli, run_python


def command_paths(command=main, path=()):
    yield path
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from command_paths(command.get_command(context, name), (*path, name))


def test_version_is_the_package_version():
    assert invoke_cli("--version").stdout == f"rdmapy {rdmapy.__version__}\n"


@pytest.mark.parametrize(
    "path", list(command_paths()), ids=lambda path: " ".join(["rdmapy", *path])
)
def test_help_has_an_example(path):
    done = invoke_cli(*path, "--help")
    assert done.returncode == 0
    assert "rdmapy " in done.stdout.partition("Example")[2]


def test_help_loads_none_of_the_library():
    code = """
        import sys
        from rdmapy.cli import main
        main(["--help"], standalone_mode=False)
        print(*sys.modules, file=sys.stderr)
    """
    loaded = set(run_python(code, check=True).stderr.split())
    assert "rdmapy.cli.lab" in loaded
    assert not loaded & {"rdmapy._native._cffi", "rdmapy.lab.launch", "asyncio", "dpkt"}


def test_unknown_command_is_bad_usage():
    done = invoke_cli("--lab", "root")
    assert done.returncode == 2
    assert "No such command 'root'" in done.stderr


def test_help_for_a_command_needs_no_lab(monkeypatch):
    monkeypatch.setenv("RDMAPY_LAB_KERNEL", "none")
    assert invoke_cli("--lab", "decode", "--help").stdout.startswith("Usage: rdmapy decode")


def test_a_lab_that_cannot_start_is_reported_as_json_too(monkeypatch):
    monkeypatch.setenv("RDMAPY_LAB_KERNEL", "none")
    done = invoke_cli("--lab", "decode", "--json", "x.pcap")
    assert done.returncode == 2
    assert json.loads(done.stdout)["error"]["message"] in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (["no-such-program"], 127, "no such program: no-such-program"),
        (["--loss", "5", "true"], 2, "0.05 is 5%"),
        (["--delay", "soon", "true"], 2, "not a number"),
        (["--pcap", "/no/such/folder/x.pcap", "true"], 2, "/no/such/folder"),
    ],
)
def test_lab_run_explains_a_mistake(arguments, status, complaint):
    done = invoke_cli("lab", "run", *arguments)
    assert done.returncode == status
    assert complaint in done.stderr


@pytest.mark.parametrize(("flags", "shown"), [([], False), (["-v"], True)])
def test_log_is_silent_unless_asked_for(flags, shown):
    code = """
        import logging, sys
        from rdmapy.cli import main
        main([*sys.argv[1:], "lab", "--help"], standalone_mode=False)
        logging.getLogger("rdmapy.cm").debug("one step")
    """
    assert ("rdmapy.cm: one step" in run_python(code, *flags, check=True).stderr) is shown


def test_bash_completes_a_subcommand_and_its_options():
    script = run_cli("--completion", "bash", check=True).stdout
    script += """
        COMP_WORDS=(rdmapy --lab lab run --ke) COMP_CWORD=4
        _rdmapy_completion "$0"
        echo "${COMPREPLY[@]}"
    """
    program = os.path.join(sysconfig.get_path("scripts"), "rdmapy")
    assert run(["bash", "-c", script, program], check=True).stdout == "--kernel\n"


@pytest.mark.parametrize("flags", [["-o", "json"], ["-ojson"], ["--output-format=json"]])
def test_the_lab_knows_nvme_cli_s_way_to_ask_for_json(monkeypatch, flags):
    monkeypatch.setenv("RDMAPY_LAB_KERNEL", "none")
    assert "error" in json.loads(invoke_cli("--lab", "nvme", "discover", *flags).stdout)


@pytest.mark.parametrize(
    ("arguments", "unbuffered"),
    [
        (["--help"], ""),
        (["decode", REJECTS], "1"),
        (["decode", "-v", "--json", REJECTS], ""),
        (["nvme", "identify", "-a", "192.0.2.1", "-n", "", "--json"], ""),
    ],
)
def test_a_full_output_device_gives_a_message(arguments, unbuffered):
    env = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    done = run(["sh", "-c", '"$@" >/dev/full', "sh", *RDMAPY, *arguments], env=env)
    assert done.returncode == 2
    assert done.stderr == "rdmapy: cannot write to standard output: No space left on device\n"
