"""The Linux kernel's NVMe-oF target, set up through configfs."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rdmapy._base.core import core_of
from rdmapy.lab import configfs, features, loop
from rdmapy.lab.configfs import ROOT, checked_nqn
from rdmapy.lab.errors import LabError
from rdmapy.lab.guest import require_guest
from rdmapy.lab.target_hosts import HostEntry, checked_secrets, secret_attributes
from rdmapy.lab.target_port import KernelPort, PortCore, checked_group
from rdmapy.nvme.wire.dhchap import HashFunction, Secret
from rdmapy.nvme.wire.ffdhe import DHGroup
from rdmapy.nvme.wire.hiding import hiding_secrets


@dataclass(frozen=True)
class KernelNamespace:
    """A namespace of a `KernelTarget`.

    Attributes:
        path: the file or device that holds its blocks. Read it to see what arrived, or write it to
            damage it.
    """

    subsystem: str
    nsid: int
    size: int
    block_size: int
    path: Path


@dataclass
class _Served:
    namespace: KernelNamespace
    folder: Path
    device: Path
    undo: contextlib.ExitStack


class KernelTarget:
    """The kernel's NVMe-oF target, on RDMA. Open it, in the lab, with `with`.

    It starts with one subsystem that has one namespace, of zeros, with the id 1. Where a method
    takes `subsystem`, that first one is the default. Closing removes everything that it made.

    Args:
        address: where it listens: an address of `rxe0` or of an open `Link`.
        port: its RDMA port number. 0 takes one that no other `KernelTarget` has taken so.
        subsystem: the first subsystem's NQN.
        size: the first namespace's size in bytes.
        block_size: the first namespace's block size.
        allowed_hosts: the host NQNs that may connect; `None` admits any.
        inline_size: the bytes of in-capsule data that it accepts; `None` is the kernel's default.
        reservations: whether the first namespace takes reservations.

    Attributes:
        address: as given.
        port: as given, or as taken.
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
        reservations: bool = False,
    ) -> None:
        configfs.endpoint_attributes(address, port or 1)
        self.address = address
        self.port = self._port_asked_for = port
        self.subsystem = checked_nqn(subsystem)
        _check_geometry(size, block_size)
        self._first_namespace = size, block_size, reservations
        self._first_hosts = _checked_hosts(allowed_hosts)
        self._inline_size = inline_size
        self._ports: list[KernelPort] = []
        self._subsystems: list[str] = []
        self._hosts: dict[str, HostEntry] = {}
        self._served: list[_Served] = []
        self._groups = {1}

    def __enter__(self) -> KernelTarget:
        require_guest("A KernelTarget")
        if self._ports:
            raise LabError("This target is open already.")
        configfs.mount()
        size, block_size, reservations = self._first_namespace
        try:
            first = PortCore(self.address, self._port_asked_for, self._subsystems)
            self._ports.append(KernelPort(first))
            self.port = first.port
            self.add_subsystem(self.subsystem, allowed_hosts=self._first_hosts)
            self.add_namespace(size=size, block_size=block_size, reservations=reservations)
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
        return tuple(served.namespace for served in self._served)

    @property
    def ports(self) -> tuple[KernelPort, ...]:
        """Its ports, oldest first."""
        return tuple(self._ports)

    def add_port(self, address: str | None = None, port: int = 0) -> KernelPort:
        """Listen in one more place, by default on the first port's address and a free number."""
        self._cores()
        core = PortCore(self.address if address is None else address, port, self._subsystems)
        try:
            for group in self._groups:
                core.add_group(group)
            if self._inline_size is not None:
                configfs.write(core.folder, param_inline_data_size=self._inline_size)
            core.start()
        except BaseException:
            core.remove()
            raise
        self._ports.append(KernelPort(core))
        return self._ports[-1]

    def add_subsystem(self, nqn: str, *, allowed_hosts: Iterable[str] | None = None) -> None:
        """Serve another subsystem, with no namespaces yet."""
        ports = self._cores()
        folder, hosts = ROOT / "subsystems" / checked_nqn(nqn), _checked_hosts(allowed_hosts)
        with configfs.explained(f"create the subsystem {nqn}"):
            folder.mkdir()
        self._subsystems.append(nqn)
        self.set_allowed_hosts(hosts, subsystem=nqn)
        for port in ports:
            if port.running:
                port.serve(nqn)

    def set_allowed_hosts(
        self, hosts: Iterable[str] | None, *, subsystem: str | None = None
    ) -> None:
        """Admit exactly these host NQNs from now on, or any host, with no secret, for `None`."""
        folder, hosts = self._subsystem_folder(subsystem), _checked_hosts(hosts)
        for link in list((folder / "allowed_hosts").iterdir()):
            link.unlink()
        configfs.write(folder, attr_allow_any_host=int(hosts is None))
        for host in hosts or ():
            if host not in self._hosts:
                self._hosts[host] = HostEntry(host, {})
            (folder / "allowed_hosts" / host).symlink_to(self._hosts[host].folder)

    @hiding_secrets
    def set_secrets(
        self,
        host_nqn: str,
        *,
        dhchap_secret: str | Secret | None,
        dhchap_controller_secret: str | Secret | None = None,
        hash: HashFunction | None = None,
        dh_group: DHGroup = DHGroup.NULL,
        subsystem: str | None = None,
    ) -> None:
        """Admit a host to a subsystem, and make it authenticate to any that lists it.

        Linux asks no secret where any host is admitted, so such a subsystem now admits only this.

        Args:
            dhchap_secret: the host's, as `DHHC-1:...`. None removes its secrets.
            dhchap_controller_secret: the target's own, for a host that asks.
            hash: by default that of the secret's transform, or else SHA-256.
        """
        folder, host = self._subsystem_folder(subsystem), checked_nqn(host_nqn)
        own, other = checked_secrets(dhchap_secret, dhchap_controller_secret)
        secrets = secret_attributes(own, other, hash, dh_group)
        links = {self._subsystem_folder(nqn) / "allowed_hosts" / host for nqn in self._subsystems}
        links = {link for link in links if link.is_symlink()}
        for link in links:
            link.unlink()
        if host in self._hosts:
            self._hosts.pop(host).close()
        self._hosts[host] = entry = HostEntry(host, secrets)
        configfs.write(folder, attr_allow_any_host=0)
        for link in links | {folder / "allowed_hosts" / host}:
            link.symlink_to(entry.folder)

    def add_namespace(
        self,
        *,
        size: int = 64 << 20,
        block_size: int = 512,
        subsystem: str | None = None,
        device: str | os.PathLike[str] | None = None,
        ana_group: int = 1,
        reservations: bool = False,
    ) -> KernelNamespace:
        """Add a namespace of zeros with the lowest free id. Only what is written takes memory.

        Args:
            device: serve this block device instead, with its own size and block size.
            ana_group: from 1 to 128. A new group starts optimized on every port.
            reservations: whether it takes reservations.
        """
        _check_geometry(size, block_size)
        parent, ana_group = self._subsystem_folder(subsystem), checked_group(ana_group)
        if reservations and not features.target_has_reservations():
            raise features.lacking("target", "reservations")
        with contextlib.ExitStack() as undo:
            if device is None:
                file = tempfile.NamedTemporaryFile(prefix="nvme-", dir="/dev/shm")  # noqa: SIM115
                undo.enter_context(file).truncate(size)
                path = Path(file.name)
                device = undo.enter_context(loop.loop_device(file.fileno(), block_size))
            else:
                path = device = Path(device).absolute()
                size, block_size = loop.geometry(device)
            self._groups.add(ana_group)
            for port in self._cores():
                port.add_group(ana_group)
            folder = configfs.make_numbered(parent / "namespaces")
            undo.callback(folder.rmdir)
            if ana_group != 1:
                configfs.write(folder, ana_grpid=ana_group)
            if reservations:
                configfs.write(folder, resv_enable=1)
            configfs.write(folder, device_path=device, enable=1)
            made = KernelNamespace(parent.name, int(folder.name), size, block_size, path)
            self._served.append(_Served(made, folder, device, undo.pop_all()))
        return made

    def resize_namespace(self, namespace: KernelNamespace, size: int) -> KernelNamespace:
        """Grow or shrink a namespace, and return its new record. Connected hosts are told.

        A `device` of your own must have that size already.
        """
        served = self._find(namespace)
        _check_geometry(size, namespace.block_size)
        if served.device != namespace.path:
            os.truncate(namespace.path, size)
            loop.follow_file_size(served.device)
        elif (actual := loop.geometry(served.device)[0]) != size:
            raise ValueError(f"{served.device} has {actual} bytes, not {size}: resize it first")
        configfs.write(served.folder, revalidate_size=1)
        served.namespace = dataclasses.replace(namespace, size=size)
        return served.namespace

    def remove_namespace(self, namespace: KernelNamespace) -> None:
        """Remove a namespace and its data, or let go of its `device`. Connected hosts are told."""
        self._served.remove(served := self._find(namespace))
        served.undo.close()

    def add_referral(self, address: str, port: int = 4420) -> None:
        """List another discovery service in the discovery log of the first port."""
        attributes = configfs.endpoint_attributes(address, port)
        folder = configfs.make_numbered(self._cores()[0].folder / "referrals")
        configfs.write(folder, **attributes, addr_portid=folder.name, enable=1)

    def start(self, *, inline_size: int | None = None) -> None:
        """Listen again on every port after `stop`, with another `inline_size` if one is given."""
        ports = self._cores()
        if inline_size is not None:
            if any(port.running for port in ports):
                raise LabError("Stop the target before changing its inline size.")
            for port in ports:
                configfs.write(port.folder, param_inline_data_size=inline_size)
            self._inline_size = inline_size
        for port in ports:
            port.start()

    def stop(self) -> None:
        """Stop listening and drop every connection. The data stays."""
        for port in self._cores():
            port.stop()

    def close(self) -> None:
        """Stop, and remove all that this target made. This may be repeated."""
        if not self._ports:
            return
        self.stop()
        for namespace in self.namespaces:
            self.remove_namespace(namespace)
        while self._subsystems:
            self.set_allowed_hosts((), subsystem=self._subsystems[-1])
            (ROOT / "subsystems" / self._subsystems.pop()).rmdir()
        while self._hosts:
            self._hosts.popitem()[1].close()
        while self._ports:
            core_of(self._ports.pop()).remove()
        self._groups = {1}

    def _cores(self) -> list[PortCore]:
        if not self._ports:
            raise LabError("The target is not open: use it inside its `with` block.")
        return [core_of(port) for port in self._ports]

    def _subsystem_folder(self, nqn: str | None) -> Path:
        self._cores()
        nqn = self.subsystem if nqn is None else nqn
        if nqn not in self._subsystems:
            raise ValueError(f"this target has no subsystem {nqn!r}")
        return ROOT / "subsystems" / nqn

    def _find(self, namespace: KernelNamespace) -> _Served:
        """A record from before a resize will do."""
        for served in self._served if isinstance(namespace, KernelNamespace) else ():
            if dataclasses.replace(served.namespace, size=namespace.size) == namespace:
                return served
        raise ValueError(f"this target has no such namespace: {namespace}")


def _checked_hosts(hosts: Iterable[str] | None) -> set[str] | None:
    if isinstance(hosts, str):
        raise TypeError("the allowed hosts must be a list of NQNs, not a single one")
    return None if hosts is None else set(map(checked_nqn, hosts))


def _check_geometry(size: int, block_size: int) -> None:
    if block_size not in (512, 1024, 2048, 4096):
        raise ValueError(f"block_size must be 512, 1024, 2048 or 4096, not {block_size}")
    if size <= 0 or size % block_size:
        raise ValueError(f"size must be a positive multiple of {block_size} bytes, not {size}")
