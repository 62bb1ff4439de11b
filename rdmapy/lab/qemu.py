"""Starts QEMU so that it cannot outlive us, with a socket for each of the guest's streams."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rdmapy.lab.guest import KERNEL_FLAG, PROVIDER_FLAG
from rdmapy.lab.host import QEMU, find_program, kvm_works, time_stamp_khz
from rdmapy.lab.initramfs import INIT, Share
from rdmapy.lab.kernel import Kernel

_PORTS = ("stdin", "stdout", "stderr", "control")  # init.sh knows them by number, from 1
_PR_SET_PDEATHSIG = 1

# Each of these is a short cut on silicon and a detour in the emulator. With ERMS, for one,
# the kernel copies memory a byte at a time.
_SLOW_WHEN_EMULATED = ("erms", "la57", "smap", "smep", "pku")
_KERNEL_ARGUMENTS = (
    f"{KERNEL_FLAG} rdinit={INIT} console=ttyS0 quiet panic=-1 oops=panic "
    # A host that is busy would make the guest distrust its timers.
    "no_timer_check tsc=reliable nowatchdog "
    # The guest guards nothing, and these cost time. With random addresses, for one, the emulator
    # translates the same code again for each process.
    "mitigations=off init_on_alloc=0 nokaslr norandmaps audit=0 lsm=capability cryptomgr.notests"
)


@dataclass(frozen=True)
class Machine:
    """The guest's hardware."""

    cpus: int
    memory: int
    count_instructions: bool

    @property
    def accelerated(self) -> bool:
        return not self.count_instructions and kvm_works()


@dataclass(frozen=True)
class Streams:
    """Our ends of the guest's streams. `console` also carries QEMU's own messages."""

    stdin: socket.socket
    stdout: socket.socket
    stderr: socket.socket
    control: socket.socket
    console: socket.socket


@contextlib.contextmanager
def start_guest(
    machine: Machine, kernel: Kernel, initramfs: bytes, shares: Sequence[Share]
) -> Iterator[Streams]:
    with contextlib.ExitStack() as running:
        with contextlib.ExitStack() as starting:
            ours, theirs = {}, {}
            for name in (*_PORTS, "console"):
                near, far = socket.socketpair()
                ours[name] = running.enter_context(near)
                theirs[name] = starting.enter_context(far).fileno()
            archive = starting.enter_context(tempfile.TemporaryFile())
            archive.write(initramfs)
            archive.flush()

            process = subprocess.Popen(
                [
                    str(find_program(QEMU)),
                    *_machine_options(machine),
                    *("-kernel", str(kernel.image), "-append", _kernel_arguments(machine, kernel)),
                    *("-initrd", f"/proc/self/fd/{archive.fileno()}"),
                    *_stream_options(theirs),
                    *_folder_options(shares),
                ],
                stdin=subprocess.DEVNULL,
                stdout=theirs["console"],
                stderr=theirs["console"],
                pass_fds=[*theirs.values(), archive.fileno()],
                start_new_session=True,  # Ctrl-C is for the program, not for QEMU
                preexec_fn=_die_with_parent(),
            )
            running.callback(process.wait)
            running.callback(process.kill)
        yield Streams(**ours)


def _die_with_parent() -> Callable[[], None]:
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)

    return in_child


def _kernel_arguments(machine: Machine, kernel: Kernel) -> str:
    arguments = f"{_KERNEL_ARGUMENTS} {PROVIDER_FLAG}{kernel.provider}"
    # Left to itself the guest measures its counter's rate, and if the host pauses it meanwhile, its
    # clock runs at the wrong speed for good. KVM tells it the rate, and counting has no pauses.
    if not machine.accelerated and not machine.count_instructions:
        khz = time_stamp_khz()
        arguments += f" tsc_early_khz={khz}" if khz else " tsc=unstable"
    return arguments


def _machine_options(machine: Machine) -> list[str]:
    options = ["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"]
    options += ["-m", str(machine.memory), "-smp", str(machine.cpus)]
    if machine.accelerated:
        return [*options, "-accel", "kvm", "-accel", "tcg", "-cpu", "max"]
    if machine.count_instructions:
        options += ["-icount", "shift=0,sleep=off"]
    cpu = ",".join(["max", *(f"{feature}=off" for feature in _SLOW_WHEN_EMULATED)])
    return [*options, "-accel", "tcg", "-cpu", cpu]


def _stream_options(descriptors: dict[str, int]) -> list[str]:
    options = []
    for name, descriptor in descriptors.items():
        options += ["-chardev", f"socket,id={name},fd={descriptor}"]
    options += ["-serial", "chardev:console"]
    options += ["-device", f"virtio-serial-pci,max_ports={len(_PORTS) + 1}"]
    for number, name in enumerate(_PORTS, start=1):
        options += ["-device", f"virtserialport,chardev={name},nr={number}"]
    return options


def _folder_options(shares: Sequence[Share]) -> list[str]:
    folders = {"host": "/,readonly=on"}
    for index, share in enumerate(shares):
        folders[f"share{index}"] = str(share.host).replace(",", ",,")
    options = []
    for tag, path in folders.items():
        options += ["-fsdev", f"local,id={tag},security_model=none,multidevs=remap,path={path}"]
        options += ["-device", f"virtio-9p-pci,fsdev={tag},mount_tag={tag}"]
    return options
