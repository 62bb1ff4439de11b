"""For code that changes the guest's kernel, and must never change a real host's."""

from __future__ import annotations

import functools
import os

from rdmapy.lab.errors import LabError
from rdmapy.lab.provider import SOFT_IWARP, SOFT_ROCE

KERNEL_FLAG = "rdmapy.lab=1"
PROVIDER_FLAG = "rdmapy.provider="


def inside() -> bool:
    """Whether this process runs in the lab's guest."""
    return KERNEL_FLAG in _kernel_arguments()


def provider() -> str:
    """The driver of the guest's devices, whose names begin with this."""
    return SOFT_IWARP if PROVIDER_FLAG + SOFT_IWARP in _kernel_arguments() else SOFT_ROCE


def own_device() -> str:
    """The device that the guest starts with."""
    return f"{provider()}0"


@functools.cache
def _kernel_arguments() -> list[str]:
    try:
        with open("/proc/cmdline") as arguments:
            return arguments.read().split()
    except OSError:
        return []


def require_guest(what: str) -> None:
    if not inside():
        raise LabError(
            f"{what} reconfigures the kernel, so it works only in the lab.\n"
            "Use `pytest --rdma-lab` or `rdmapy lab run -- PROGRAM`."
        )
    if os.geteuid() != 0:
        raise LabError(f"{what} needs root in the guest.")


def configure(*command: str, lines: str = "") -> str:
    """Run a configuration tool, with `lines` as its input, and return its output."""
    import subprocess

    from rdmapy.lab.host import find_program

    done = subprocess.run(
        [find_program(command[0]) or command[0], *command[1:]],
        input=lines,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise LabError(f"`{' '.join(command)}` failed in the guest: {done.stderr.strip()}")
    return done.stdout


def load_modules(*names: str) -> None:
    if missing := [name for name in names if not os.path.exists(f"/sys/module/{name}")]:
        configure("modprobe", "--config", os.devnull, "--all", *missing)
