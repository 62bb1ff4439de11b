"""What the guest's kernel can do for NVMe, found by looking."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from rdmapy.lab import configfs
from rdmapy.lab.errors import LabError
from rdmapy.lab.guest import load_modules

_KERNELS = {"authentication": "6.12 and latest have", "reservations": "latest has"}


@functools.cache
def host_authenticates() -> bool:
    # Linux 6.1 lists the options for secrets even if it was built to ignore them.
    load_modules("nvme_rdma")
    if Path("/sys/module/nvme_auth").exists():
        return True
    return b" nvme_auth_negotiate" in Path("/proc/kallsyms").read_bytes()


@functools.cache
def target_authenticates() -> bool:
    return _has_attribute("dhchap_key", _probe("hosts"))


@functools.cache
def target_has_reservations() -> bool:
    subsystem = _probe("subsystems")
    return _has_attribute("resv_enable", subsystem, subsystem / "namespaces" / "1")


def lacking(side: str, feature: str) -> LabError:
    return LabError(
        f"The NVMe {side} of Linux {os.uname().release} has no {feature}.\n"
        f"Of the lab's kernels, {_KERNELS[feature]}: choose with RDMAPY_LAB_KERNEL."
    )


def _probe(kind: str) -> Path:
    return configfs.ROOT / kind / f"nqn.2026-12.test:probe-{os.getpid()}"


def _has_attribute(name: str, folder: Path, *inner: Path) -> bool:
    configfs.mount()
    folder.mkdir()
    try:
        return _has_attribute(name, *inner) if inner else (folder / name).exists()
    finally:
        folder.rmdir()
