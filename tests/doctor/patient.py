"""A process that has imported rdmapy but never touched a device, and forks for each scenario.

libibverbs and librdmacm look at the host once and remember it, so each scenario needs a process of
its own, and a new interpreter would cost the guest seconds each time.
"""

import dataclasses
import importlib
import json
import os
import pickle
import signal
import sys
import traceback

import rdmapy
from tests.doctor import faults
from tests.support.processes import invoke_cli, wait_until

_SECONDS_FOR_A_SCENARIO = 40


@dataclasses.dataclass
class Report:
    """What `rdmapy doctor --json` said."""

    status: int
    findings: list

    @classmethod
    def of(cls, *arguments):
        done = invoke_cli("doctor", "--json", *arguments)
        findings = json.loads(done.stdout)["findings"]
        assert all(f["fix"] for f in findings if f["level"] in ("warning", "failed")), findings
        return cls(done.returncode, findings)

    def find(self, check, level, words=""):
        """The one such finding, as its message and its fix."""
        texts = [
            f"{finding['message']}.\n{finding['fix'] or ''}"
            for finding in self.findings
            if (finding["check"], finding["level"]) == (check, level)
            and words in finding["message"]
        ]
        assert len(texts) == 1, json.dumps(self.findings, indent=1)
        return texts[0]


def outcomes(setup, calls):
    """After every step of `setup`, the result or the error of each of `calls`."""
    for step in setup:
        step()
    results = []
    for call in calls:
        try:
            results.append(call())
        except rdmapy.RdmaError as error:
            results.append(error)
    return results


def opened(name=None):
    with rdmapy.open_device(name) as device:
        return device.name


def allocate(size):
    with rdmapy.open_device() as device, device.create_pd() as pd, pd.allocate(size) as buffer:
        return len(buffer)


def exchange(host):
    """What a listener on `host` sees of a client: its private data."""
    with rdmapy.listen(host, 0) as listener, rdmapy.CMChannel() as channel:
        client = channel.create_id()
        client.resolve_address(*listener.address)
        assert not channel.get_event(timeout=5).error
        client.resolve_route()
        assert not channel.get_event(timeout=5).error
        with client.device.create_pd() as pd, client.device.create_cq(256) as cq:
            client.connect(client.create_qp(pd, cq), private_data=b"hello")
            request = listener.get_request(timeout=5)
            request.reject()
            return request.private_data.rstrip(b"\0")


def child_reads_registered_memory():
    """The wait status of a forked child that does."""
    memory = bytearray(1 << 20)
    with rdmapy.open_device() as device, device.create_pd() as pd, pd.register(memory):
        if not (child := os.fork()):
            os._exit(memory[len(memory) // 2])
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def move_address_while_open(name, interface, address, other):
    """Write over `address`, move its GID by giving its slot to `other`, and write again."""

    def index():
        return next(g.index for g in device.port().gids if str(g) == f"::ffff:{address}")

    def change(command, present):
        faults.ip(command)
        host = command.split()[2].partition("/")[0]
        wait_until(lambda: any(host in str(g) for g in device.port().gids) == present)

    def write():
        with (
            pd.create_qp(rdmapy.QPType.RC, cq) as qp,
            pd.allocate(8, rdmapy.Access.REMOTE_WRITE) as region,
        ):
            qp.connect(qp.endpoint)
            region.view[:4] = b"ping"
            qp.post_write(region[:4], region[4:].remote).wait(timeout=5)
            return bytes(region.view[4:8]), exchange(address)

    def use_index(number):
        pd.create_address_handle(rdmapy.Path(gid=address, source_gid_index=number)).close()

    with rdmapy.open_device(name) as device, device.create_pd() as pd, device.create_cq(512) as cq:
        before, first = index(), write()
        change(f"address del {address}/24 dev {interface}", False)
        change(f"address add {other}/32 dev {interface}", True)
        change(f"address add {address}/24 dev {interface}", True)
        change(f"address del {other}/32 dev {interface}", False)
        (refusal,) = outcomes([], [lambda: use_index(before)])
        return before, index(), [first, write()], refusal, Report.of()


def serve():
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    for module in ("rdmapy.doctor.checkup", "rdmapy.cli.doctor", "rdmapy.cli.devices"):
        importlib.import_module(module)
    for name in ("listen", "CMChannel"):
        getattr(rdmapy, name)
    invoke_cli("--version")
    while requests.peek(1):
        request = pickle.load(requests)
        if child := os.fork():
            if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                pickle.dump((f"the scenario died with status {status}", None), answers)
                answers.flush()
            continue
        signal.alarm(_SECONDS_FOR_A_SCENARIO)
        try:
            answer = pickle.dumps((None, outcomes(*request)))
        except BaseException:
            answer = pickle.dumps((traceback.format_exc(), None))
        answers.write(answer)
        answers.flush()
        os._exit(0)
