"""What an array does, against the Linux kernel's host: paths, secrets, reservations, formats."""

import json
import mmap
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rdmapy import lab, nvme
from rdmapy.nvme import ANAState, DHGroup, FabricsType, HashFunction, Secret
from tests.support.kernel_host import nvme_cli
from tests.support.processes import run, wait_until

pytestmark = pytest.mark.lab_only

PAGE = 4096
FAULTS = int(os.environ.get("RDMAPY_TEST_PATH_FAULTS", "6"))


def open_directly(device):
    return open(os.open(device, os.O_RDWR | os.O_DIRECT), "r+b", buffering=0)


def write(disk, offset, data):
    pages = mmap.mmap(-1, len(data))
    pages[:] = data
    assert os.pwritev(disk.fileno(), [pages], offset) == len(data)


def read(disk, offset, length):
    pages = mmap.mmap(-1, length)
    os.preadv(disk.fileno(), [pages], offset)
    return pages[:]


class Writer:
    """Writes and checks its own pages, and knows what each must hold."""

    PAGES = 32

    def __init__(self, number):
        self.start, self.expected = number * self.PAGES * PAGE, bytearray(self.PAGES * PAGE)
        self.draw, self.rounds = random.Random(number), 0

    def work(self, device, stop):
        with open_directly(device) as disk:
            while not stop.is_set():
                offset, length = self.pick()
                self.expected[offset : offset + length] = data = self.draw.randbytes(length)
                write(disk, self.start + offset, data)
                offset, length = self.pick()
                assert read(disk, self.start + offset, length) == self.expected[offset:][:length]
                self.rounds += 1

    def pick(self):
        return self.draw.randrange(self.PAGES - 3) * PAGE, self.draw.choice([1, 4]) * PAGE


@pytest.mark.timeout(90 + 8 * FAULTS)
def test_verified_io_survives_path_losses_and_ana_changes(scripted_target, kernel_host):
    target, draw, stop = scripted_target, random.Random(15), threading.Event()
    ports = target.ports[0], target.add_port()
    paths = {port: kernel_host.connect(port, subsystem=target.subsystem) for port in ports}
    writers = [Writer(number) for number in range(3)]

    def go_on_through(port):
        """Until each writer has done more, and this port has carried a write."""
        rounds = [writer.rounds for writer in writers]
        with target.on(nvme.IOOpcode.WRITE, port=port).call(lambda seen: None) as rule:
            wait_until(
                lambda: (
                    any(job.done() and job.result() for job in jobs)
                    or (
                        rule.hits
                        and all(w.rounds > n for w, n in zip(writers, rounds, strict=True))
                    )
                )
            )

    def lose(port, other):
        cut = target.on(port=port, queue_id=1, skip=draw.randrange(4), times=1)
        cut.call(lambda seen: port.stop()).wait(timeout=60)
        go_on_through(other)
        # Linux calls a path live before it turns notices on, and would miss a change in between.
        listening = target.on(nvme.AdminOpcode.ASYNC_EVENT_REQUEST, port=port, times=1)
        with listening.call(lambda seen: None) as rule:
            port.start()
            rule.wait(timeout=60)
        paths[port].wait_for("live")

    def change(port, other):
        state = draw.choice([ANAState.INACCESSIBLE, ANAState.PERSISTENT_LOSS, ANAState.CHANGE])
        other.set_ana_state(ANAState.CHANGE)
        port.set_ana_state(state, notify=draw.random() < 0.5)
        paths[other].wait_for(ANAState.CHANGE)
        other.set_ana_state(ANAState.NON_OPTIMIZED)
        go_on_through(other)
        paths[port].wait_for(state)

    with ThreadPoolExecutor(len(writers)) as threads:
        jobs = [threads.submit(writer.work, kernel_host.device(), stop) for writer in writers]
        try:
            for fault in range(FAULTS):
                port, other = draw.sample(ports, 2)
                port.set_ana_state(ANAState.OPTIMIZED)
                other.set_ana_state(ANAState.NON_OPTIMIZED)
                paths[other].wait_for(ANAState.NON_OPTIMIZED)
                go_on_through(port)
                (change if fault % 2 else lose)(port, other)
        finally:
            stop.set()
            for port in ports:
                port.start()
                port.set_ana_state(ANAState.OPTIMIZED)
    assert [job.result() for job in jobs] == [None] * len(jobs)
    expected = b"".join(writer.expected for writer in writers).ljust(1 << 20, b"\0")
    assert target.namespaces[0].read(0, blocks=2048) == expected
    assert len(kernel_host.devices) == 1


@pytest.mark.needs("nvme_authentication")
@pytest.mark.parametrize(
    ("function", "group"), list(zip([*HashFunction] * 2, DHGroup, strict=True))
)
def test_each_hash_and_group_authenticates(scripted_target, kernel_host, function, group):
    secrets = {"dhchap_secret": Secret.generate(transform=function if group < 3 else None)}
    if group % 2 == 0:
        secrets["dhchap_controller_secret"] = Secret.generate(transform=function)
    scripted_target.set_secrets(kernel_host.host_nqn, **secrets, hash=function, dh_group=group)
    kernel_host.connect(scripted_target, **secrets, io_queues=1)
    with open_directly(kernel_host.device()) as disk:
        write(disk, 0, b"x" * PAGE)
    assert scripted_target.namespaces[0].read(0) == b"x" * 512
    assert f"authenticated with hash hmac({function.name.lower()})" in kernel_host.log
    assert f"dhgroup {group.name.lower()}" in kernel_host.log


@pytest.mark.needs("nvme_authentication")
def test_a_wrong_secret_fails_either_way_and_a_new_one_is_taken_up(scripted_target, kernel_host):
    target, wrong = scripted_target, Secret.generate()
    secrets = {"dhchap_secret": Secret.generate(), "dhchap_controller_secret": Secret.generate()}
    target.set_secrets(kernel_host.host_nqn, **secrets)
    for tried in ({}, *(secrets | {name: wrong} for name in secrets)):
        with pytest.raises(lab.LabError):
            kernel_host.connect(target, **tried)
    assert "controller authentication failed" in kernel_host.log
    assert {seen.command.opcode for seen in target.commands if not seen.status} == {0x7F}

    assert target.subsystem not in nvme_cli("discover", kernel_host, target).stdout
    kernel_host.connect(target, subsystem=nvme.DISCOVERY_NQN, **secrets).disconnect()

    path = kernel_host.connect(target, subsystem=target.subsystem, **secrets, io_queues=1)
    target.set_secrets(kernel_host.host_nqn, **secrets | {"dhchap_secret": wrong})
    with target.on(FabricsType.AUTHENTICATION_SEND).call(lambda seen: None) as sends:
        Path("/sys/class/nvme", path.name, "dhchap_secret").write_text(wrong.reveal())
        sends.wait(6, timeout=60)  # three messages on each queue
    with open_directly(kernel_host.device(subsystem=target.subsystem)) as disk:
        assert read(disk, 0, PAGE) == bytes(PAGE)


def cli(path, line, *, check=True):
    verb, *options = line.split()
    return run(["nvme", verb, f"/dev/{path.name}", *options], check=check)


def test_two_hosts_fence_each_other_with_every_type(scripted_target, kernel_host):
    def may(path):
        """Through the path itself, since Linux joins both hosts' paths into one disk."""
        commands = {"r": "--opcode=2 -r -l 512 -b", "w": "--opcode=8"}
        done = {k: cli(path, f"io-passthru -n 1 {c}", check=False) for k, c in commands.items()}
        assert all(
            "Reservation Conflict" in each.stderr for each in done.values() if each.returncode
        )
        return "".join(kind for kind in done if not done[kind].returncode)

    with lab.KernelHost() as second_host:
        holder, other = (host.connect(scripted_target) for host in (kernel_host, second_host))
        kernel_host.device(), second_host.device()
        keys, old_type = {holder: 0xA, other: 0xB}, 1
        cli(other, "resv-register -n 1 --nrkey=0xB")
        cli(other, "resv-acquire -n 1 --crkey=0xB --rtype=1")
        cli(holder, "resv-register -n 1 --nrkey=0xA")
        for kind in range(1, 7):
            victim = 0 if old_type >= 5 else keys[other]
            preempt = f"--crkey={keys[holder]} --prkey={victim} --racqa={1 + kind % 2}"
            cli(holder, f"resv-acquire -n 1 {preempt} --rtype={kind}")
            assert (may(holder), may(other)) == ("rw", "r" if kind % 2 else "")
            cli(other, f"resv-register -n 1 --nrkey={keys[other]}")
            assert may(other) == {1: "r", 2: ""}.get(kind, "rw")
            holder, other, old_type = other, holder, kind
        report = json.loads(cli(holder, "resv-report -n 1 --eds -o json").stdout)
        assert (report["rtype"], {each["rkey"] for each in report["regctlext"]}) == (6, {0xA, 0xB})
        cli(holder, f"resv-release -n 1 --crkey={keys[holder]} --rrela=1")
        assert may(other) == "rw"


def test_linux_follows_a_resize_and_manages_a_protected_namespace(scripted_target, kernel_host):
    target, data = scripted_target, os.urandom(2 * PAGE)
    path = kernel_host.connect(target)
    with open_directly(kernel_host.device()) as disk:
        target.resize_namespace(target.namespaces[0], 128 << 20)
        wait_until(lambda: disk.seek(0, os.SEEK_END) == 128 << 20)
        write(disk, 0, data)
    cli(path, "copy -n 1 --sdlba=64 --slbs=8,0 --blocks=7,7")
    cli(path, "verify -n 1 --start-block=64 --block-count=15")
    assert target.namespaces[0].read(64, blocks=16) == data[PAGE:] + data[:PAGE]

    cli(path, f"create-ns --nsze=2048 --ncap=2048 --flbas={0x12} --dps=1 --nmic=1")
    cli(path, f"attach-ns -n 2 -c {path.controller_id}")
    protected = target.namespaces[1]
    with open_directly(kernel_host.device(2)) as disk:
        write(disk, PAGE, data)
        assert read(disk, PAGE, len(data)) == data == protected.read(8, blocks=16)
        assert protected.read_metadata(9)[4:] == (9).to_bytes(4, "big")
    # Not by a read, for which the newest kernels ask no check when the controller strips the guard.
    verify = ["nvme", "verify", kernel_host.device(2), "-s", "8", "-c", "15", "--prinfo=4"]
    run(verify, check=True)
    protected.write(9, bytes(512))
    assert "Guard Check Error" in run(verify).stderr
    cli(path, "format -n 2 --lbaf=1 --force")
    assert (protected.block_size, protected.protection) == (4096, 0)
    cli(path, "delete-ns -n 2")
    wait_until(lambda: len(kernel_host.devices) == 1)
