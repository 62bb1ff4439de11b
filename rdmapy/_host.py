"""Why this host cannot do RDMA, read from sysfs and /dev. Errors and `doctor` share the words."""

from __future__ import annotations

import os
import resource

_INSTALL = (
    "Install rdma-core: `apt install libibverbs1 librdmacm1 ibverbs-providers` on Debian and "
    "Ubuntu, `dnf install libibverbs librdmacm` on Fedora."
)


def explain_missing_extension(error: ImportError) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"rdmapy's extension is not built ({error}). Install the package with pip."
    return f"rdma-core is missing or too old ({error}). {_INSTALL}"


def explain_no_device() -> str:
    return (
        "this host has no RDMA device.\nTry `rdmapy --lab ping` in a throwaway guest, or make a "
        "Soft-RoCE device: `modprobe rdma_rxe` and `rdma link add rxe0 type rxe netdev INTERFACE`."
    )


def explain_open_failure(device: str, errno: int) -> str:
    return f"cannot open {device}: {os.strerror(errno)}. Check the nodes in /dev/infiniband."


def explain_no_cm(errno: int) -> str:
    return (
        f"cannot open the RDMA connection manager: {os.strerror(errno)}. "
        "It needs /dev/infiniband/rdma_cm, which `modprobe rdma_ucm` makes."
    )


def locked_memory_limit() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def explain_locked_memory() -> str:
    limit = locked_memory_limit()
    if limit is None:
        return "The locked-memory limit is unlimited, so the host or the device is out of memory."
    return (
        f"The locked-memory limit is {limit} bytes, for all that this process registers. Raise it "
        "with `ulimit -l`, in /etc/security/limits.conf, or with `docker run --ulimit memlock=-1`."
    )
