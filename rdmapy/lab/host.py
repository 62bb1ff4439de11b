"""What the lab needs from the machine that it runs on."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import IO

from rdmapy.errors import RdmaUnavailable

QEMU = "qemu-system-x86_64"

# The guest runs the host's own programs, so `ip` and `rdma` are needed here too.
_PACKAGES = {  # program: (Debian, Fedora)
    QEMU: ("qemu-system-x86", "qemu-system-x86-core"),
    "busybox": ("busybox-static", "busybox"),
    "modprobe": ("kmod", "kmod"),
    "depmod": ("kmod", "kmod"),
    "ip": ("iproute2", "iproute"),
    "rdma": ("iproute2", "iproute"),
    "tc": ("iproute2", "iproute-tc"),
}


def with_sbin(path: str) -> str:
    """An ordinary user's PATH lacks the folders that hold modprobe and tc."""
    folders = path.split(os.pathsep)
    return os.pathsep.join(folders + [f for f in ("/usr/sbin", "/sbin") if f not in folders])


def find_program(name: str) -> str | None:
    return shutil.which(name, path=with_sbin(os.environ.get("PATH", os.defpath)))


def check_host() -> None:
    """Raise `RdmaUnavailable`, naming every missing package, unless a guest can start."""
    machine = os.uname().machine
    if machine != "x86_64":
        raise RdmaUnavailable(f"The lab needs an x86-64 host, and this one is {machine}.")
    missing = [name for name in _PACKAGES if not find_program(name)]
    if missing:
        debian, fedora = (
            " ".join(dict.fromkeys(_PACKAGES[name][column] for name in missing))
            for column in (0, 1)
        )
        raise RdmaUnavailable(
            f"The lab needs programs that are not installed: {', '.join(missing)}.\n"
            f"Debian: apt install {debian}. Fedora: dnf install {fedora}."
        )


def kvm_works() -> bool:
    # Some virtual machines offer /dev/kvm on a CPU that cannot back it.
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return False
    return not {"vmx", "svm"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())


def time_stamp_khz() -> int | None:
    """The rate of this machine's time-stamp counter, which an emulated guest reads as its own."""
    return time_stamp_khz_in(Path("/proc/cpuinfo").read_text())


def time_stamp_khz_in(cpuinfo: str) -> int | None:
    """On x86, Linux reports twice the rate in MHz as the BogoMIPS. gVisor only repeats the MHz."""
    figures = dict(re.findall(r"^(bogomips|cpu MHz)\s*: (\d+\.\d+)$", cpuinfo, re.MULTILINE))
    bogomips, mhz = (float(figures.get(name, 0)) for name in ("bogomips", "cpu MHz"))
    return round(bogomips * 500) if bogomips and abs(bogomips - mhz) > 0.01 else None


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(base, "rdmapy", "lab").absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RdmaUnavailable(
            f"The lab cannot keep its kernel in {folder}: {error.strerror}.\n"
            "Set XDG_CACHE_HOME to a folder that you can write."
        ) from error
    return folder


def output_of(
    program: str, *arguments: str | Path, cwd: Path | None = None, stdin: IO[bytes] | None = None
) -> str:
    """Run one step of the lab's preparation."""
    if (path := find_program(program)) is None:
        raise RdmaUnavailable(f"The lab could not be prepared: {program} is not installed.")
    done = subprocess.run(
        [path, *arguments],
        cwd=cwd,
        stdin=stdin or subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        reason = " ".join(done.stderr.strip().splitlines()[-2:])
        raise RdmaUnavailable(f"The lab could not be prepared: {program} failed.\n{reason}")
    return done.stdout
