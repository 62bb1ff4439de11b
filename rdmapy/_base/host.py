"""Why this host cannot do RDMA, read from sysfs and /dev. Errors and `doctor` share the words.

rdma-core's own codes say little: it leaves a device out of its list when the node or the provider
is missing, and reports a node that it may not open as one that does not exist.
"""

from __future__ import annotations

import contextlib
import errno
import os
import resource
from collections.abc import Collection
from typing import NamedTuple, TypeVar

from rdmapy._base import descriptors, sysfs
from rdmapy._base.sysfs import SysfsPort
from rdmapy.errors import VerbsError

_NODES = "/dev/infiniband"
_CAP_IPC_LOCK = 14
_IFF_UP = 1
_FORK_VARIABLES = ("RDMAV_FORK_SAFE", "IBV_FORK_SAFE")
_SOFT_ROCE = "`modprobe rdma_rxe` and `rdma link add rxe0 type rxe netdev INTERFACE`"
# A network driver, and the module that adds RDMA to its adapters.
_RDMA_MODULES = {
    "mlx5_core": "mlx5_ib", "mlx4_core": "mlx4_ib", "ice": "irdma", "bnxt_en": "bnxt_re",
    "qede": "qedr", "cxgb4": "iw_cxgb4",
}  # fmt: skip


class Diagnosis(NamedTuple):
    """What is wrong, as a clause with no full stop, and what to do about it, as sentences."""

    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}.\n{self.fix}"


def explain_missing_extension(error: ImportError) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"rdmapy's extension is not built ({error}).\nInstall the package with pip."
    return (
        f"rdma-core is missing or too old ({error}).\nInstall it: `apt install libibverbs1 "
        "librdmacm1 ibverbs-providers` on Debian and Ubuntu, `dnf install libibverbs librdmacm` "
        "on Fedora."
    )


def explain_no_device() -> str:
    """For when libibverbs lists no device."""
    if names := sysfs.device_names():
        # A container is given the nodes of the devices that it is meant to use.
        given = [n for n in names if os.path.exists(f"{_NODES}/{sysfs.verbs_node(n)}")]
        return str(diagnose_unlisted((given or names)[0]))
    if any(node.startswith("uverbs") for node in sysfs.entries(_NODES)):
        return (
            f"{_NODES} has device nodes, but this network namespace has no RDMA device.\n"
            "On the host, hand one over with `rdma dev set DEVICE netns NAME`, or use the host's "
            "network (`docker run --network host`)."
        )
    for driver, module in _RDMA_MODULES.items():
        bound = any(":" in entry for entry in sysfs.entries(f"/sys/bus/pci/drivers/{driver}"))
        if bound and not os.path.exists(f"/sys/module/{module}"):
            return (
                f"this host has no RDMA device, though it has a {driver} adapter.\nTry `modprobe "
                f"{module}`, or `rdmapy --lab ping` in a throwaway guest, or make a Soft-RoCE "
                f"device: {_SOFT_ROCE}."
            )
    return (
        "this host has no RDMA device.\nTry `rdmapy --lab ping` in a throwaway guest, or make a "
        f"Soft-RoCE device: {_SOFT_ROCE}."
    )


def explain_unknown_device(name: str, listed: Collection[str]) -> str:
    """For a name that is not among those that libibverbs lists."""
    if name in sysfs.device_names():
        return str(diagnose_unlisted(name))
    if not listed:
        return explain_no_device()
    return f"there is no RDMA device {name!r}. This host has: {', '.join(sorted(listed))}."


def diagnose_unlisted(device: str) -> Diagnosis:
    """For a device that the kernel has and libibverbs does not list."""
    return diagnose_access(device) or Diagnosis(
        f"the kernel has {device}, but libibverbs has no provider for it",
        "Install the providers: `apt install ibverbs-providers` on Debian and Ubuntu, `dnf install "
        "libibverbs` on Fedora. They must be of the same release as libibverbs, and be named in "
        "/etc/libibverbs.d.",
    )


def diagnose_access(device: str) -> Diagnosis | None:
    """What keeps this process from the node of a device that the kernel has."""
    if node := sysfs.verbs_node(device):
        return _diagnose_node(device, node, f"{sysfs.VERBS}/{node}")
    if os.path.exists("/sys/module/ib_uverbs"):
        return Diagnosis(
            f"the driver of {device} does not offer it to programs",
            "Use another device, and see what `dmesg` says of this one.",
        )
    return Diagnosis(
        f"programs cannot use {device}, because the module ib_uverbs is not loaded",
        "Run `modprobe ib_uverbs` on the host.",
    )


def _diagnose_node(subject: str, node: str, sysfs_folder: str) -> Diagnosis | None:
    path = f"{_NODES}/{node}"
    try:
        number = os.stat(path).st_rdev
        found, wanted = f"{os.major(number)}:{os.minor(number)}", sysfs.read(f"{sysfs_folder}/dev")
        if wanted and found != wanted:
            return Diagnosis(
                f"{path} is stale: it is device {found}, and {subject} is now {wanted}",
                "Restart the container, or on the host run `udevadm trigger`.",
            )
        os.close(os.open(path, os.O_RDWR))  # only opening shows what a device cgroup forbids
    except FileNotFoundError:
        return Diagnosis(
            f"{subject} needs {path}, which is missing",
            f"Give a container the node: `docker run --device {path}`, or `--device {_NODES}` for "
            "all. On the host, run `udevadm trigger`.",
        )
    except PermissionError as error:
        fix = (
            f"Allow the device in the container or the service: `docker run --device {path}` (a "
            "volume is not enough), or `DeviceAllow=` under systemd."
            if error.errno == errno.EPERM
            else f"Run `chmod a+rw {path}` as root, or install the rdma-core package, whose udev "
            "rules do that at each boot."
        )
        return Diagnosis(f"{subject} needs {path}, which user {os.geteuid()} may not open", fix)
    except OSError:
        pass  # the caller's own error says as much
    return None


def explain_open_failure(device: str, errno: int) -> str:
    can_look = errno not in descriptors.SHORTAGES
    if can_look and device in sysfs.device_names() and (diagnosis := diagnose_access(device)):
        return str(diagnosis)
    return f"cannot open {device}: {os.strerror(errno)}.\n{_advise_on(errno)}"


def explain_no_cm(errno: int) -> str:
    subject, folder = "the RDMA connection manager", "/sys/class/misc/rdma_cm"
    if not os.path.exists(folder) and not os.path.exists(f"{_NODES}/rdma_cm"):
        return (
            f"{subject} needs {_NODES}/rdma_cm, and the module rdma_ucm, which makes it, is not "
            "loaded.\nRun `modprobe rdma_ucm` on the host."
        )
    can_look = errno not in descriptors.SHORTAGES
    if can_look and (diagnosis := _diagnose_node(subject, "rdma_cm", folder)):
        return str(diagnosis)
    return f"cannot open {subject}: {os.strerror(errno)}.\n{_advise_on(errno)}"


def _advise_on(code: int) -> str:
    if code in descriptors.SHORTAGES:
        return descriptors.ADVICE
    if code == errno.ENOMEM:
        return explain_locked_memory()
    return "See `dmesg`, and check that rdma-core is recent enough for the kernel's driver."


def explain_no_active_port(devices: Collection[str]) -> str:
    cause = f"no port of {', '.join(devices)} is active"
    for port in sysfs.ports():
        if port.device in devices and (diagnosis := diagnose_port(port)):
            return f"{cause}: {diagnosis}"
    return f"{cause}.\nCheck the cable, and that the network interface is up."


def diagnose_port(port: SysfsPort) -> Diagnosis | None:
    """Why a port is not active. None if it is."""
    state = port.state
    if not state or state.startswith("ACTIVE"):
        return None
    if port.is_infiniband:
        return _diagnose_infiniband_port(port, state)
    interface = port.local_interface
    flags = sysfs.read(f"{sysfs.INTERFACES}/{interface}/flags") if interface else ""
    if not flags:
        return Diagnosis(f"{port} is down", "Check its cable, and bring its network interface up.")
    if not int(flags, 16) & _IFF_UP:
        return Diagnosis(
            f"{port} is down, because {interface} is switched off",
            f"Run `ip link set {interface} up`.",
        )
    return Diagnosis(
        f"{port} is down, because {interface} has no carrier",
        "Check the cable, and that the switch port or the other end of the link is up.",
    )


def _diagnose_infiniband_port(port: SysfsPort, state: str) -> Diagnosis:
    if state != "DOWN":
        return Diagnosis(
            f"{port} has a link, but no subnet manager has activated it (its state is {state})",
            "Start `opensm` on one host of the fabric, or the subnet manager of the switch.",
        )
    return Diagnosis(
        f"{port} is down (its physical state is {port.physical_state})",
        "Check the cable, and that neither this port nor the switch's is disabled.",
    )


def diagnose_no_address(port: SysfsPort) -> Diagnosis:
    """For an active port that serves no routable address of this network namespace."""
    interface = port.interface
    if interface is None and port.is_infiniband:
        return Diagnosis(
            f"{port} has no IP over InfiniBand interface in this network namespace",
            "Connections need one, though plain verbs do not. Run `modprobe ib_ipoib` and give the "
            "interface an address, or use the host's network (`docker run --network host`).",
        )
    if port.local_interface is None:
        where = f"{interface}, which is" if interface else "an interface that is"
        return Diagnosis(
            f"{port} is on {where} in another network namespace",
            "Use the host's network (`docker run --network host`), or give this namespace a "
            "macvlan or a virtual function of the adapter.",
        )
    return Diagnosis(
        f"{port} has no routable IP address on {interface}",
        f"Run `ip address add ADDRESS/PREFIX dev {interface}` and `ip link set {interface} up`.",
    )


def locked_memory_limit() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def may_lock_any_amount() -> bool:
    if locked_memory_limit() is None:
        return True
    # The capability counts only in the first user namespace, which maps every id.
    mapped = sysfs.read("/proc/self/uid_map").split() or ["4294967295"]
    capabilities = int(_process_status("CapEff") or "0", 16)
    return mapped[-1] == "4294967295" and bool(capabilities >> _CAP_IPC_LOCK & 1)


def diagnose_locked_memory() -> Diagnosis:
    limit, hard_limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    cause = f"the locked-memory limit is {limit} bytes"
    if pinned := int(_process_status("VmPin") or 0) * 1024:
        cause += f", of which this process has registered {pinned}"
    if hard_limit != limit:
        most = "unlimited" if hard_limit == resource.RLIM_INFINITY else hard_limit // 1024
        return Diagnosis(cause, f"Raise it with `ulimit -l {most}`, which needs no privilege.")
    return Diagnosis(
        cause,
        "Raise it (`ulimit -l` shows it) with `* - memlock unlimited` in "
        "/etc/security/limits.conf and a new login, `LimitMEMLOCK=infinity` under systemd, or "
        "`docker run --ulimit memlock=-1`.",
    )


def explain_locked_memory() -> str:
    with contextlib.suppress(VerbsError):  # out of descriptors as well
        if may_lock_any_amount():
            return "No locked-memory limit applies, so the host or the device is out of memory."
        return sentences(diagnose_locked_memory())
    return "See the locked-memory limit, with `ulimit -l`."


def fork_safety_variables() -> list[str]:
    """Those that are set."""
    return [name for name in _FORK_VARIABLES if os.environ.get(name, "0") != "0"]


def sentences(diagnosis: Diagnosis | str) -> str:
    """A diagnosis as advice, to follow another sentence. Device names keep their case."""
    text = str(diagnosis)
    is_word = text.startswith(("the ", "this ", "no ", "programs ", "cannot "))
    return text[0].upper() + text[1:] if is_word else text


def _process_status(field: str) -> str:
    return next(iter(sysfs.read("/proc/self/status").partition(f"\n{field}:")[2].split()), "")


_E = TypeVar("_E", bound=VerbsError)


def errno_error(kind: type[_E], code: int, action: str, advice: str = "") -> _E:
    """An error that reads "cannot <action>: <what the code means>. <advice>"."""
    name = errno.errorcode.get(code, f"errno {code}")
    if code in descriptors.SHORTAGES:
        advice = descriptors.ADVICE
    return kind(f"cannot {action}: {os.strerror(code)} ({name}). {advice}".rstrip(), errno=code)
