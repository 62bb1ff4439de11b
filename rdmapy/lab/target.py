"""The Linux kernel's NVMe-oF target, set up through configfs."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rdmapy.lab.errors import LabError
from rdmapy.lab.guest import configure, load_modules, require_guest

_CONFIGFS = Path("/sys/kernel/config")
_ROOT = _CONFIGFS / "nvmet"
_LOOP_CTL_GET_FREE, _LOOP_SET_FD, _LOOP_CLR_FD = 0x4C82, 0x4C00, 0x4C01
_LOOP_SET_BLOCK_SIZE = 0x4C09
_LONGEST_NQN = 223


@dataclass(frozen=True)
class KernelNamespace:
    """A namespace of a `KernelTarget`.

    Attributes:
        path: the file that holds its blocks. Read it to see what arrived, or write it to damage it.
    """

    subsystem: str
    nsid: int
    size: int
    block_size: int
    path: Path


class KernelTarget:
    """The kernel's NVMe-oF target, on RDMA. Open it, in the lab, with `with`.

    It starts with one subsystem that has one namespace, of zeros, with the id 1. Where a method
    takes `subsystem`, that first one is the default. Closing removes everything that it made.

    Args:
        address: where it listens: an address of `rxe0` or of an open `Link`.
        port: its RDMA port number.
        subsystem: the first subsystem's NQN.
        size: the first namespace's size in bytes.
        block_size: the first namespace's block size.
        allowed_hosts: the host NQNs that may connect; `None` admits any.
        inline_size: the bytes of in-capsule data that it accepts; `None` is the kernel's default.

    Attributes:
        address: as given.
        port: as given.
        subsystem: as given.
    """

    def __init__(
        self,
        address: str = "192.0.2.1",
        port: int = 4420,
        *,
        subsystem: str = "nqn.2026-12.test:open",
        size: int = 64 << 20,
        block_size: int = 512,
        allowed_hosts: Iterable[str] | None = None,
        inline_size: int | None = None,
    ) -> None:
        self._endpoint = _endpoint_attributes(address, port)
        self.address = address
        self.port = port
        self.subsystem = _checked_nqn(subsystem)
        _check_geometry(size, block_size)
        self._first_namespace = size, block_size
        self._first_hosts = _checked_hosts(allowed_hosts)
        self._inline_size = inline_size
        self._port_folder: Path | None = None
        self._subsystems: list[str] = []
        self._hosts: set[str] = set()
        self._namespaces: dict[KernelNamespace, contextlib.ExitStack] = {}
        self._running = False

    def __enter__(self) -> KernelTarget:
        require_guest("A KernelTarget")
        if self._port_folder is not None:
            raise LabError("This target is open already.")
        load_modules("nvmet_rdma", "loop")
        if not _ROOT.exists():
            configure("mount", "-t", "configfs", "configfs", str(_CONFIGFS))
        try:
            self._port_folder = _make_numbered(_ROOT / "ports")
            _write(self._port_folder, **self._endpoint)
            self.add_subsystem(self.subsystem, allowed_hosts=self._first_hosts)
            self.add_namespace(size=self._first_namespace[0], block_size=self._first_namespace[1])
            self.start(inline_size=self._inline_size)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def namespaces(self) -> tuple[KernelNamespace, ...]:
        """The namespaces of all its subsystems, oldest first."""
        return tuple(self._namespaces)

    def add_subsystem(self, nqn: str, *, allowed_hosts: Iterable[str] | None = None) -> None:
        """Serve another subsystem, with no namespaces yet."""
        self._port()
        folder, hosts = _ROOT / "subsystems" / _checked_nqn(nqn), _checked_hosts(allowed_hosts)
        with _explained(f"create the subsystem {nqn}"):
            folder.mkdir()
        self._subsystems.append(nqn)
        self.set_allowed_hosts(hosts, subsystem=nqn)
        if self._running:
            self._serve(nqn)

    def set_allowed_hosts(
        self, hosts: Iterable[str] | None, *, subsystem: str | None = None
    ) -> None:
        """Admit exactly these host NQNs from now on, or any host for `None`."""
        folder, hosts = self._subsystem_folder(subsystem), _checked_hosts(hosts)
        for link in list((folder / "allowed_hosts").iterdir()):
            link.unlink()
        _write(folder, attr_allow_any_host=int(hosts is None))
        for host in hosts or ():
            (_ROOT / "hosts" / host).mkdir(exist_ok=True)
            self._hosts.add(host)
            (folder / "allowed_hosts" / host).symlink_to(_ROOT / "hosts" / host)

    def add_namespace(
        self, *, size: int = 64 << 20, block_size: int = 512, subsystem: str | None = None
    ) -> KernelNamespace:
        """Add a namespace of zeros with the lowest free id. Only what is written takes memory."""
        _check_geometry(size, block_size)
        parent = self._subsystem_folder(subsystem)
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(tempfile.NamedTemporaryFile(prefix="nvme-", dir="/dev/shm"))
            file.truncate(size)
            device = undo.enter_context(_loop_device(file.fileno(), block_size))
            folder = _make_numbered(parent / "namespaces")
            undo.callback(folder.rmdir)
            _write(folder, device_path=device, enable=1)
            made = KernelNamespace(parent.name, int(folder.name), size, block_size, Path(file.name))
            self._namespaces[made] = undo.pop_all()
        return made

    def remove_namespace(self, namespace: KernelNamespace) -> None:
        """Remove a namespace and its data. Connected hosts are told."""
        if namespace not in self._namespaces:
            raise ValueError(f"this target has no such namespace: {namespace}")
        self._namespaces.pop(namespace).close()

    def add_referral(self, address: str, port: int = 4420) -> None:
        """List another discovery service in the discovery log."""
        attributes = _endpoint_attributes(address, port)
        folder = _make_numbered(self._port() / "referrals")
        _write(folder, **attributes, addr_portid=folder.name, enable=1)

    def start(self, *, inline_size: int | None = None) -> None:
        """Listen again after `stop`, with another `inline_size` if one is given."""
        folder = self._port()
        if inline_size is not None:
            if self._running:
                raise LabError("Stop the target before changing its inline size.")
            _write(folder, param_inline_data_size=inline_size)
        if not self._running:
            for nqn in self._subsystems:
                self._serve(nqn)
            self._running = True

    def stop(self) -> None:
        """Stop listening and drop every connection. The data stays."""
        for link in list((self._port() / "subsystems").iterdir()):
            link.unlink()
        self._running = False

    def close(self) -> None:
        """Stop, and remove all that this target made. This may be repeated."""
        if self._port_folder is None:
            return
        self.stop()
        for namespace in self.namespaces:
            self.remove_namespace(namespace)
        for nqn in self._subsystems:
            self.set_allowed_hosts((), subsystem=nqn)
            self._subsystem_folder(nqn).rmdir()
        for host in self._hosts:
            with contextlib.suppress(OSError):  # another target may admit it too
                (_ROOT / "hosts" / host).rmdir()
        for referral in list((self._port_folder / "referrals").iterdir()):
            referral.rmdir()
        self._port_folder.rmdir()
        self._port_folder, self._subsystems, self._hosts = None, [], set()

    def _port(self) -> Path:
        if self._port_folder is None:
            raise LabError("The target is not open: use it inside its `with` block.")
        return self._port_folder

    def _subsystem_folder(self, nqn: str | None) -> Path:
        self._port()
        nqn = self.subsystem if nqn is None else nqn
        if nqn not in self._subsystems:
            raise ValueError(f"this target has no subsystem {nqn!r}")
        return _ROOT / "subsystems" / nqn

    def _serve(self, nqn: str) -> None:
        # The kernel starts to listen when a port gets its first subsystem.
        with _explained(f"listen on {self.address}, port {self.port}"):
            (self._port() / "subsystems" / nqn).symlink_to(_ROOT / "subsystems" / nqn)


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LabError(f"The kernel target could not {action}: {error.strerror}.") from error


def _write(folder: Path, **attributes: object) -> None:
    for name, value in attributes.items():
        with _explained(f"set {name} to {value}"):
            (folder / name).write_text(str(value))


def _make_numbered(parent: Path) -> Path:
    numbers = itertools.count(1)
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := parent / str(next(numbers))).mkdir()
            return folder


@contextlib.contextmanager
def _loop_device(file: int, block_size: int) -> Iterator[str]:
    """A namespace that is backed by a plain file has no choice of block size."""
    with open("/dev/loop-control", "rb") as control:
        path = f"/dev/loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}"
    with open(path, "r+b", buffering=0) as device:
        fcntl.ioctl(device, _LOOP_SET_FD, file)
        try:
            fcntl.ioctl(device, _LOOP_SET_BLOCK_SIZE, block_size)
            yield path
        finally:
            fcntl.ioctl(device, _LOOP_CLR_FD)


def _endpoint_attributes(address: str, port: int) -> dict[str, object]:
    family = f"ipv{ipaddress.ip_address(address).version}"
    if not 0 < port < 65536:
        raise ValueError(f"port must be from 1 to 65535, not {port}")
    return {
        "addr_trtype": "rdma",
        "addr_adrfam": family,
        "addr_traddr": address,
        "addr_trsvcid": port,
    }


def _checked_nqn(nqn: str) -> str:
    # It becomes the name of a folder.
    if not nqn.strip(".") or "/" in nqn or len(nqn.encode()) > _LONGEST_NQN:
        raise ValueError(f"an NQN here has 1 to {_LONGEST_NQN} bytes and no slash, unlike {nqn!r}")
    return nqn


def _checked_hosts(hosts: Iterable[str] | None) -> set[str] | None:
    if isinstance(hosts, str):
        raise TypeError("the allowed hosts must be a list of NQNs, not a single one")
    return None if hosts is None else set(map(_checked_nqn, hosts))


def _check_geometry(size: int, block_size: int) -> None:
    if block_size not in (512, 1024, 2048, 4096):
        raise ValueError(f"block_size must be 512, 1024, 2048 or 4096, not {block_size}")
    if size <= 0 or size % block_size:
        raise ValueError(f"size must be a positive multiple of {block_size} bytes, not {size}")
