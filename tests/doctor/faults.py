"""Ways to break the host for one process. `tests.doctor.patient` runs them in a child."""

import ctypes
import errno
import os
import platform
import resource
import socket
import stat
import struct
import subprocess
from pathlib import Path

NODES = Path("/dev/infiniband")
_CLONE_NEWNS, _CLONE_NEWNET = 0x00020000, 0x40000000
_MS_PRIVATE_RECURSIVE = 1 << 18 | 1 << 14
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount(kind, folder, options=""):
    _check(_libc.unshare(_CLONE_NEWNS))
    _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_MS_PRIVATE_RECURSIVE), None))
    _check(_libc.mount(b"none", os.fsencode(folder), kind.encode(), 0, options.encode()))


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def hide(*folders):
    for folder in folders:
        _mount("tmpfs", folder)


def node_of(device):
    folders = Path("/sys/class/infiniband_verbs").glob("uverbs*")
    return next(f.name for f in folders if (f / "ibdev").read_text().strip() == device)


def keep_nodes(*names, forbidden=None, stale=None):
    """Make /dev/infiniband anew, as a container runtime does."""
    numbers = {name: (NODES / name).stat().st_rdev for name in names}
    hide(NODES)
    for name, number in numbers.items():
        os.mknod(NODES / name, stat.S_IFCHR, number + 20 if name == stale else number)
        os.chmod(NODES / name, 0o600 if name == forbidden else 0o666)


def deny_in_cgroup(name, folder):
    """What a container gets that has the nodes as a volume."""
    number = (NODES / name).stat().st_rdev
    _mount("cgroup", folder, "devices")
    group = folder / "rdmapy-doctor"
    group.mkdir(exist_ok=True)
    (group / "devices.deny").write_text(f"c {os.major(number)}:{os.minor(number)} rw")
    (group / "cgroup.procs").write_text("0")


def enter_network_namespace(interface="eth0"):
    _check(_libc.unshare(_CLONE_NEWNET))
    _mount("sysfs", "/sys")
    ip(
        "link set lo up",
        f"link add {interface} type dummy",
        f"address add 198.19.0.2/24 dev {interface}",
        f"link set {interface} up",
    )


def become_nobody():
    os.setgroups([])
    os.setgid(65534)
    os.setuid(65534)


def limit_locked_memory(soft, hard):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (soft, hard))


def set_variable(name, value):
    os.environ[name] = value


def refuse_rdma_netlink():
    """A seccomp filter, as in a sandbox. libibverbs then cannot ask the kernel about fork."""
    socket_call, netlink_rdma = {"x86_64": 41, "aarch64": 198}[platform.machine()], 20
    load, unless_equal_skip, give = 0x20, 0x15, 0x06
    program = [
        (load, 0, 0, 0), (unless_equal_skip, 0, 5, socket_call),
        (load, 0, 0, 16), (unless_equal_skip, 0, 3, socket.AF_NETLINK),
        (load, 0, 0, 32), (unless_equal_skip, 0, 1, netlink_rdma),
        (give, 0, 0, 0x00050000 | errno.EPROTONOSUPPORT), (give, 0, 0, 0x7FFF0000),
    ]  # fmt: skip
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    set_seccomp, filter_mode = 22, 2
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    _check(_libc.prctl(set_seccomp, ctypes.c_ulong(filter_mode), header))


class Spare:
    """The device of the `spare` fixture."""

    device = "sick"
    interface = "sick0"
    far_end = "sick1"
    address = "198.18.0.1"
    neighbour = "198.18.0.2"

    def read(self, attribute):
        return Path(f"/sys/class/infiniband/{self.device}/ports/1/{attribute}").read_text()

    def alone(self):
        """A step of set-up after which it is the only device with a node."""
        keep_nodes(node_of(self.device), "rdma_cm")
