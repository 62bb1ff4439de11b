import pickle
import subprocess

import pytest

from rdmapy.lab import guest
from tests.doctor import faults
from tests.support.processes import PYTHON, ROOT, run, wait_until


@pytest.fixture(scope="session")
def _patient():
    command = [*PYTHON, "-c", "from tests.doctor.patient import serve; serve()"]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        yield child


@pytest.fixture
def observe(_patient):
    """`observe(setup, *calls)` runs them in a fresh process. An RdmaError counts as a result."""

    def observe(setup, *calls):
        pickle.dump((setup, calls), _patient.stdin)
        _patient.stdin.flush()
        failure, results = pickle.load(_patient.stdout)
        assert failure is None, failure
        return results

    return observe


@pytest.fixture
def spare():
    """A device to break. This process must not open it, or it could not be removed."""
    spare = faults.Spare()
    faults.ip(
        f"link add {spare.interface} type veth peer name {spare.far_end}",
        f"address add {spare.address}/24 dev {spare.interface}",
        f"link set {spare.far_end} up",
        f"link set {spare.interface} up",
    )
    try:
        kind = ["type", guest.provider(), "netdev", spare.interface]
        run(["rdma", "link", "add", spare.device, *kind], check=True)
        wait_until(lambda: "ACTIVE" in spare.read("state"))
        yield spare
    finally:
        run(["rdma", "link", "del", spare.device])
        faults.ip(f"link del {spare.interface}")
