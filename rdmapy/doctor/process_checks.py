"""Checks of what this process may do: its locked memory, its queues, and fork."""

from __future__ import annotations

from rdmapy._base import sysfs
from rdmapy._base.host import (
    diagnose_locked_memory,
    fork_safety_variables,
    locked_memory_limit,
    may_lock_any_amount,
)
from rdmapy.cm.connection import DEFAULT_RECV_DEPTH, DEFAULT_RECV_SIZE
from rdmapy.doctor.findings import Finding, Level
from rdmapy.doctor.inventory import DeviceRecord
from rdmapy.errors import RdmaError
from rdmapy.verbs.context import kernel_copies_on_fork
from rdmapy.verbs.device import open_device
from rdmapy.verbs.enums import QPType

_COMFORTABLE_LIMIT = 256 << 20
# The receives of both ends of one connection, and as much again for what they send.
_LEAST_MEMORY = 4 * DEFAULT_RECV_DEPTH * DEFAULT_RECV_SIZE


def check_locked_memory() -> Finding:
    limit = locked_memory_limit()
    if limit is None or may_lock_any_amount():
        return Finding("memlock", Level.OK, "no locked-memory limit applies")
    if limit >= _COMFORTABLE_LIMIT:
        return Finding("memlock", Level.OK, f"the locked-memory limit is {limit >> 20} MiB")
    return Finding.of("memlock", Level.WARNING, diagnose_locked_memory())


def check_resources(record: DeviceRecord) -> Finding:
    try:
        with (
            open_device(record.name) as device,
            device.create_pd() as pd,
            pd.allocate(_LEAST_MEMORY),
            device.create_cq(256) as cq,
        ):
            pd.create_qp(QPType.RC, cq).close()
    except RdmaError as error:
        return Finding.of("resources", Level.FAILED, error)
    return Finding("resources", Level.OK, f"{record.name} registers memory and makes a queue pair")


def check_fork(device: str) -> Finding:
    variables = fork_safety_variables()
    copies = kernel_copies_on_fork()
    # Whether libibverbs heeds the variables depends on its release, so see what it does.
    if variables and _children_lose_registered_pages(device):
        fix = (
            f"Unset {' and '.join(variables)}: this kernel makes fork safe without it."
            if copies
            else "Register only memory from `pd.allocate`, or start children with "
            "multiprocessing's spawn method."
        )
        message = (
            f"{variables[0]} is set, so a forked child loses every page that holds registered "
            "memory, and crashes on the Python objects that share one"
        )
        return Finding("fork", Level.WARNING, message, fix)
    if copies:
        return Finding("fork", Level.OK, "the kernel copies registered memory for a forked child")
    return Finding(
        "fork",
        Level.WARNING,
        "the kernel does not say that it copies registered memory on fork, so a parent that forks "
        "may silently stop seeing what the device writes",
        "Use Linux 5.12 or later, or fork before you register memory, or start children with "
        "multiprocessing's spawn method.",
    )


def _children_lose_registered_pages(name: str) -> bool:
    try:
        with open_device(name) as device, device.create_pd() as pd, pd.allocate(1) as page:
            return "dc" in _mapping_flags(page.address)  # "do not copy"
    except RdmaError:
        return True  # as the variable asks


def _mapping_flags(address: int) -> list[str]:
    # The advice sets the page apart from its neighbours, so a mapping starts there.
    mapping = sysfs.read("/proc/self/smaps").partition(f"\n{address:08x}-")[2]
    return mapping.partition("VmFlags:")[2].partition("\n")[0].split()
