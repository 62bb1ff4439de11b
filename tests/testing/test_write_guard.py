"""What the guard refuses, and when. tests/nvme/host/test_fixtures.py has it on a real queue."""

import pytest

from rdmapy.nvme import Command
from rdmapy.nvme.wire import management, nvm, reservations
from rdmapy.testing.harmless import name_if_harmful
from tests.support.processes import PYTHON, run, run_python

QUICK = ["-q", "-p", "no:hypothesispytest", "-p", "no:cacheprovider"]
# Shows the guards a Write, as a queue does before it sends one.
WRITER = """
import types, pytest
from rdmapy.nvme.host.guards import guards

class Queue:
    queue_id, session = 1, types.SimpleNamespace(name="the target")

def write():
    for guard in guards:
        guard(Queue(), bytes([1]) + bytes(63))

def attempt(who):
    try:
        write()
        outcome = "wrote"
    except (pytest.UsageError, pytest.skip.Exception) as error:
        outcome = type(error).__name__
    with open("log", "a") as log:
        print(who, outcome, file=log)
"""


def property_set(offset, size=4):
    return Command(opcode=0x7F, nsid=0, cdw10=size // 8, cdw11=offset)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (property_set(0x14), None),
        (property_set(0x1C), None),
        (property_set(0x24), None),
        (property_set(0x20), "NVM Subsystem Reset"),
        (property_set(0x1C, 8), "NVM Subsystem Reset"),
        (property_set(0x23), "NVM Subsystem Reset"),
        (property_set(0x64), "NVM Subsystem Shutdown"),
        (property_set(0x60, 8), "NVM Subsystem Shutdown"),
        (property_set(0x1300), "A vendor-specific property"),
        (Command(opcode=0x7F, nsid=4, cdw11=0x20), None),
        (Command(opcode=0x7F, nsid=0xC0), "Fabrics command 0xc0"),
        (Command(opcode=9, cdw10=0x0F), None),
        (Command(opcode=9, cdw10=1 << 31 | 0x0F), "Saving feature 0x0f"),
        *(
            (Command(opcode=9, cdw10=feature), f"Setting feature {feature:#04x}")
            for feature in (0x02, 0x05, 0x06, 0x83, 0x84, 0xC0)
        ),
    ],
)
def test_only_what_is_known_to_be_harmless_passes(command, name):
    assert name_if_harmful(command, admin=True) == name


def test_what_changes_namespaces_or_reservations_does_not_pass():
    for command in (
        management.create(8, 0, 0, False, False)[0],
        management.delete(1),
        management.attachment(1, [1], detach=True)[0],
        management.format_nvm(1, 0, 0, False, 0),
    ):
        assert name_if_harmful(command, admin=True)
    for actions in reservations.ACTIONS.values():
        command, _ = reservations.build(1, reservations.ReservationRequest(actions(0)))
        assert name_if_harmful(command, admin=False).startswith("Reservation")
    assert name_if_harmful(nvm.copy(1, [(0, 1)], 1)[0], admin=False) == "Copy"
    assert name_if_harmful(reservations.report(1, 64), admin=False) is None


def test_the_guard_covers_a_run_and_what_it_leaves_but_not_the_program(tmp_path):
    (tmp_path / "writer.py").write_text(WRITER)
    (tmp_path / "conftest.py").write_text(
        "from writer import attempt\nattempt('import')\n"
        "def pytest_configure(): attempt('configure')\n"
        "def pytest_unconfigure(): attempt('unconfigure')\n"
    )
    (tmp_path / "test_it.py").write_text("""
import atexit, threading, __main__
from writer import attempt

def test_first():
    atexit.register(attempt, "atexit")
    later = lambda: (__main__.go.wait(), attempt("thread"))
    __main__.thread = threading.Thread(target=later)
    __main__.thread.start()
    attempt("test")

def test_second():
    __main__.go.set()
    __main__.thread.join()
    (own := threading.Thread(target=attempt, args=["second"])).start()
    own.join()
""")
    program = """
        import sys, threading, pytest, writer
        go = threading.Event()
        first = pytest.main([*sys.argv[1:], "-k", "first"])
        writer.attempt("program")
        assert pytest.main([*sys.argv[1:], "-k", "second", "--nvme-allow-writes"]) == first == 0
    """
    run_python(program, *QUICK, "--nvme-target=192.0.2.7", cwd=tmp_path, check=True)
    assert (tmp_path / "log").read_text().splitlines() == [
        *("import UsageError", "configure UsageError", "test Skipped", "unconfigure UsageError"),
        *("program wrote", "import wrote", "configure wrote", "thread UsageError", "second wrote"),
        *("unconfigure wrote", "atexit UsageError"),
    ]


def test_a_write_outside_a_test_is_a_usage_error(tmp_path):
    (tmp_path / "conftest.py").write_text(f"{WRITER}\ndef pytest_configure(): write()")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --nvme-target 192.0.2.7")
    done = run([*PYTHON, "-m", "pytest", *QUICK], cwd=tmp_path)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert done.stderr.strip() == (
        "ERROR: Write may destroy data or disturb other hosts on the target; "
        "see --nvme-allow-writes"
    )
