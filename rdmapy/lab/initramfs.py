"""Packs one run into an initramfs, so that the guest needs no folder of ours to clean up."""

from __future__ import annotations

import os
import shlex
import stat
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rdmapy.errors import RdmaUnavailable
from rdmapy.lab.host import find_program
from rdmapy.lab.kernel import Kernel

INIT = "/rdmapy-lab/init"
GUEST_FOLDER = "/run/rdmapy-lab"


@dataclass(frozen=True)
class Share:
    """A folder of the host's that the guest may write."""

    host: Path
    guest: Path
    # Much faster to read, but blind to what the host changes meanwhile.
    cached: bool = False


@dataclass(frozen=True)
class Job:
    """What the guest is to run."""

    command: Sequence[str]
    cwd: Path
    env: Mapping[str, str]
    shares: Sequence[Share]


def build_initramfs(kernel: Kernel, job: Job, end_mark: bytes) -> bytes:
    files = {
        "init": Path(__file__).with_name("init.sh").read_bytes(),
        "busybox": _static_busybox(),
        "job": os.fsencode(_job_script(kernel, job, end_mark)),
        "start": os.fsencode(_start_script(job)),
    }
    for index, module in enumerate(kernel.boot_modules):
        files[f"modules/{index:03}-{module.name}"] = module.read_bytes()

    entries = [_entry(name, stat.S_IFDIR) for name in ("rdmapy-lab", "rdmapy-lab/modules")]
    entries += [_entry(f"rdmapy-lab/{name}", stat.S_IFREG, data) for name, data in files.items()]
    # switch_root refuses to leave a root that has no /init.
    entries += [_entry("init", stat.S_IFREG), _entry("TRAILER!!!", 0)]
    return b"".join(entries)


def _job_script(kernel: Kernel, job: Job, end_mark: bytes) -> str:
    values = {
        "modules": kernel.modules,
        "provider": kernel.provider,
        "ip": find_program("ip"),
        "rdma": find_program("rdma"),
        "end_mark": "".join(f"\\{byte:03o}" for byte in end_mark),
    }
    lines = [f"{name}={shlex.quote(str(value))}" for name, value in values.items()]
    lines.append("mount_shares() { :")
    for index, share in enumerate(job.shares):
        cache = "loose" if share.cached else "mmap"
        lines.append(shlex.join(["share", f"share{index}", str(share.guest), cache]))
    return "\n".join([*lines, "}\n"])


def _start_script(job: Job) -> str:
    variables = [f"{name}={value}" for name, value in job.env.items()]
    command = list(job.command)
    if "=" in command[0]:  # env would take it for a variable
        command = ["/bin/sh", "-c", 'exec "$@"', "sh", *command]
    return (
        f"cd {shlex.quote(str(job.cwd))} || exit\n"
        f"exec <{GUEST_FOLDER}/stdin >{GUEST_FOLDER}/stdout 2>{GUEST_FOLDER}/stderr\n"
        f"echo $$ >{GUEST_FOLDER}/pid\n"
        "echo started >&3\n"
        f"exec {GUEST_FOLDER}/busybox env -i -- {shlex.join(variables + command)} 3>&-\n"
    )


def _static_busybox() -> bytes:
    program = Path(str(find_program("busybox"))).read_bytes()
    (table,), (size, count) = (
        struct.unpack_from("<Q", program, 32),
        struct.unpack_from("<HH", program, 54),
    )
    needs_loader = b"\3\0\0\0"  # PT_INTERP
    if any(program.startswith(needs_loader, table + size * index) for index in range(count)):
        raise RdmaUnavailable(
            "The lab needs a statically linked busybox.\nDebian: apt install busybox-static."
        )
    return program


def _entry(name: str, kind: int, data: bytes = b"") -> bytes:
    """One member of a cpio archive in the "newc" format."""
    fields = (0, kind | 0o755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
    header = ("070701" + "".join(f"{field:08x}" for field in fields) + name + "\0").encode()
    return b"".join([header, bytes(-len(header) % 4), data, bytes(-len(data) % 4)])
