"""Runs one program in a fresh guest."""

from __future__ import annotations

import compileall
import contextlib
import errno
import json
import logging
import numbers
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from rdmapy._base.checks import byte_view, instance, integer
from rdmapy.lab.errors import LabError, LabTimeout
from rdmapy.lab.guest import inside
from rdmapy.lab.host import check_host, with_sbin
from rdmapy.lab.initramfs import GUEST_FOLDER, Job, Share, build_initramfs
from rdmapy.lab.kernel import get_kernel
from rdmapy.lab.link import Link, settings_of
from rdmapy.lab.qemu import Machine, start_guest
from rdmapy.lab.relay import Output, Relay, Sink

StrPath = str | os.PathLike[str]

_log = logging.getLogger("rdmapy.lab")

_LEAST_MEMORY, _MOST_MEMORY = 256, 1 << 20
_MOST_SHARES = 24  # each takes a PCI slot
_GUESTS_OWN_FOLDERS = ("/dev", "/proc", "/sys")


def run(
    command: Sequence[StrPath],
    *,
    kernel: StrPath | None = None,
    provider: str | None = None,
    cpus: int = 1,
    memory: int = 2048,
    timeout: float | None = None,
    share: Iterable[StrPath] = (),
    link: Link | None = None,
    pcap: StrPath | None = None,
    count_instructions: bool = False,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    input: bytes | None = None,
    capture_output: bool = False,
) -> subprocess.CompletedProcess[bytes]:
    """Run `command` as root in a throwaway guest that has `rxe0` on 192.0.2.1 and 2001:db8::1.

    The guest sees this machine's files, but what it writes outside `share` is discarded. It has
    no network card. Ctrl-C goes to the program, and `KeyboardInterrupt` is raised once the
    program has ended. A program killed by a signal has the status 128 plus its number.

    Args:
        command: the program and its arguments.
        kernel: a series ("6.12", "6.1"), "latest", a .deb or a vmlinuz file. The default is
            `$RDMAPY_LAB_KERNEL`, or else 6.12.
        provider: "rxe" for Soft-RoCE, or "siw" for Soft-iWARP and `siw0` in place of `rxe0`. The
            default is `$RDMAPY_LAB_PROVIDER`, or else rxe.
        cpus: how many the guest has.
        memory: in MiB.
        timeout: seconds from the start of the boot.
        share: folders that the guest may write.
        link: a `Link` to have open while the program runs.
        pcap: a file for the RDMA packets that cross `link`.
        count_instructions: make the guest's clock advance 1 ns for each instruction.
        cwd: the working folder; by default the current one.
        env: the environment; by default the current one.
        input: the program's standard input; by default ours.
        capture_output: return the output as bytes instead of passing it on as it comes.

    Raises:
        RdmaUnavailable: a package or the kernel is missing.
        LabError: the guest died. The message ends with its console.
        LabTimeout: `timeout` ran out.
    """
    machine = checked_machine(cpus, memory, count_instructions)
    if isinstance(share, str | os.PathLike):
        raise TypeError("share must be a list of folders, not a single one")
    job = make_job(command, [checked_share(folder) for folder in share], cwd, env)
    if link is not None:
        job = _with_link(job, instance("link", link, Link), pcap)
    elif pcap is not None:
        raise ValueError("pcap needs a link: traffic within one device never reaches a wire")

    stdout, stderr = bytearray(), bytearray()
    status, interrupted = run_job(
        job,
        machine,
        kernel=kernel,
        provider=provider,
        timeout=timeout,
        input=input,
        sinks=(stdout.extend, stderr.extend) if capture_output else None,
    )
    if interrupted:
        interrupt = KeyboardInterrupt()
        vars(interrupt)["status"] = status  # for the command, which exits as the program did
        raise interrupt
    if capture_output:
        return subprocess.CompletedProcess(command, status, bytes(stdout), bytes(stderr))
    return subprocess.CompletedProcess(command, status)


def python_command(statement: str, arguments: Sequence[str]) -> list[str]:
    """A command for this interpreter that finds the same modules, whatever its working folder."""
    path = [os.path.abspath(folder) for folder in sys.path]
    return [sys.executable, "-c", f"import sys; sys.path[:] = {path!r}; {statement}", *arguments]


def make_job(
    command: Sequence[StrPath],
    shares: Sequence[Share],
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
) -> Job:
    if isinstance(command, str | bytes):
        raise TypeError("command must be a list of the program and its arguments, not a string")
    if not command:
        raise ValueError("command is empty")
    program, *arguments = (os.fspath(word) for word in command)
    folder = Path(cwd or ".").resolve(strict=True)
    if not folder.is_dir() or any(map(folder.is_relative_to, _GUESTS_OWN_FOLDERS)):
        raise ValueError(f"the guest cannot work in {folder}: it is not a folder that it sees")

    variables = dict(os.environ if env is None else env)
    variables["PATH"] = with_sbin(variables.get("PATH", os.defpath))
    variables["PYTHONUNBUFFERED"] = "1"
    if any("\0" in text for text in (program, *arguments, *variables, *variables.values())):
        raise ValueError("the command or its environment holds a null byte")

    # Found here, so that a mistake costs no boot and busybox cannot put its own in its place.
    found = shutil.which(folder / program if "/" in program else program, path=variables["PATH"])
    if found is None:
        raise FileNotFoundError(errno.ENOENT, "No such program", program)

    # A parent is mounted first, or it would hide its child.
    shares = sorted(set(shares), key=lambda share: share.guest)
    if len(shares) > _MOST_SHARES:
        raise ValueError(f"at most {_MOST_SHARES} folders can be shared, not {len(shares)}")
    return Job([os.path.abspath(found), *arguments], folder, variables, shares)


def run_job(
    job: Job,
    machine: Machine,
    *,
    kernel: StrPath | None,
    provider: str | None,
    timeout: float | None = None,
    input: bytes | None = None,
    sinks: tuple[Sink, Sink] | None = None,
) -> tuple[int, bool]:
    """Boot, and return the program's status and whether Ctrl-C was pressed."""
    if timeout is not None and not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be seconds or None, not {timeout!r}")
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds or None, not {timeout}")
    stdin = _own_input() if input is None else bytes(byte_view("input", input))
    if inside():
        raise LabError("This is the lab already: run the program directly.")
    check_host()
    prepared = get_kernel(kernel, _show_progress, provider)
    # Compiling takes twenty times longer in the guest, which would then discard the result.
    if os.access(package := Path(__file__).parents[1], os.W_OK):
        compileall.compile_dir(package, quiet=2)

    end_mark = b"\xfe" + os.urandom(12).hex().encode()
    initramfs = build_initramfs(prepared, job, end_mark)
    stdout, stderr = sinks or (_writer(sys.stdout), _writer(sys.stderr))

    booting = (
        f"booting Linux {prepared.modules.name} ({'KVM' if machine.accelerated else 'emulated'})"
    )
    _log.info("%s", booting)
    if sinks is None and sys.stderr.isatty():
        _show_progress(booting)
    # With several emulated CPUs, the kernel now and then trips over patching its own code.
    may_boot_again = machine.cpus > 1
    while True:
        with start_guest(machine, prepared, initramfs, job.shares) as streams:
            relay = Relay(streams, stdin, Output(stdout, end_mark), Output(stderr, end_mark))
            try:
                return relay.run(timeout), relay.interrupted
            except LabError as error:
                if relay.started or isinstance(error, LabTimeout) or not may_boot_again:
                    raise
                _log.info("booting again: %s", error)
        may_boot_again = False


def checked_machine(cpus: int, memory: int, count_instructions: bool) -> Machine:
    cpus = integer("cpus", cpus, 1, 255)
    memory = integer("memory", memory, _LEAST_MEMORY, _MOST_MEMORY, limit="it is in MiB")
    if count_instructions and cpus != 1:
        raise ValueError(f"instructions can be counted on one CPU only, not on {cpus}")
    return Machine(cpus, memory, count_instructions)


def can_share(folder: Path) -> bool:
    """Whether mounting `folder` leaves the guest's own mounts in view."""
    return not Path(GUEST_FOLDER).is_relative_to(folder) and not any(
        folder == Path(own) for own in _GUESTS_OWN_FOLDERS
    )


def checked_share(path: StrPath) -> Share:
    folder = Path(path).resolve()
    if not folder.is_dir():
        raise ValueError(f"cannot share {folder}: it is not a folder")
    if not can_share(folder):
        raise ValueError(f"cannot share {folder}: the guest needs its own. Name a folder below it.")
    return Share(folder, folder)


def _with_link(job: Job, link: Link, pcap: StrPath | None) -> Job:
    shares, capture = list(job.shares), ""
    if pcap is not None:
        file = Path(pcap).resolve()
        file.write_bytes(b"")  # fail now if it cannot be written
        # Mounted out of the way, so that the program's own writes there are still discarded.
        shares.append(Share(file.parent, Path(GUEST_FOLDER, "capture")))
        capture = f"{GUEST_FOLDER}/capture/{file.name}"
    call = f"main({json.dumps([settings_of(end) for end in (link.a, link.b)])!r}, {capture!r})"
    command = python_command(f"from rdmapy.lab.with_link import main; {call}", job.command)
    return Job(command, job.cwd, job.env, shares)


def _show_progress(message: str) -> None:
    print(f"rdmapy lab: {message}", file=sys.stderr, flush=True)


def _own_input() -> bytes | int:
    """Our standard input, unless it is closed or a terminal that would stop us for reading."""
    with contextlib.suppress(OSError):
        os.fstat(0)
        if not os.isatty(0) or os.tcgetpgrp(0) == os.getpgrp():
            return 0
    return b""


def _writer(stream: TextIO) -> Sink:
    def write(data: bytes) -> None:
        stream.flush()
        if hasattr(stream, "buffer"):
            view = memoryview(data)
            while view:  # an unbuffered stream may take only a part
                view = view[stream.buffer.write(view) or 0 :]
        else:  # a notebook's, for instance
            stream.write(data.decode(errors="replace"))
        stream.flush()

    return write
